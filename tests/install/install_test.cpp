// parorch as a stranger meets it: installed somewhere, asked for help, and completed by a shell.
#include <doctest/doctest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "common/base/words.hpp"
#include "common/config/keys.hpp"
#include "tests/support/harness.hpp"
#include "worker/cuda/coverage.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

Words lines_of(const std::string& text) {
  std::istringstream stream(text);
  Words lines;
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

Finished shell(const std::string& script, const Words& arguments) {
  return Child(Words{"/bin/bash", "-ec", script, "bash"} + arguments,
               {{"CUDA_VISIBLE_DEVICES", ""}})
      .wait();
}

TEST_CASE("the tarball runs the quick sweep from anywhere, on its own libraries") {
  const TempDir dir;
  const fs::path build = fs::path(built("parorch")).parent_path().parent_path();
  const std::string tree = dir / "some where";
  const Finished packed = shell(R"("$1" --config "$2/CPackConfig.cmake" -B "$3"; mkdir "$4"
      tar -xzf "$3"/parorch-*.tar.gz --strip-components 1 -C "$4"; rm -r "$3")",
                                {PARORCH_CPACK, build, dir / "package", tree});
  REQUIRE_MESSAGE(packed.exit_code == 0, packed.out, packed.err);
  for (const char* file : {"parorch/slurm", "parorch/hardware/A40.json", "parorch/schemas",
                           "parorch/examples/train_pytorch.py", "doc/parorch/docs/slurm.md",
                           "bash-completion/completions/parorch", "zsh/site-functions/_parorch"})
    CHECK_MESSAGE(fs::exists(fs::path(tree) / "share" / file), file);
  CHECK(fs::exists(tree + "/bin/parorch-worker-cuda") == fs::exists(built("parorch-worker-cuda")));

  const Finished run =
      shell(R"(cd "$1"; "$2/bin/parorch" sweep quick --strict --json)", {dir.path(), tree});
  REQUIRE_MESSAGE(run.exit_code == 0, run.err);
  CHECK(run.json().size() == 4);
  CHECK(fs::exists(dir / "results/quick/results.json"));

  const std::string libraries = shell(R"(ldd "$1"/bin/*)", {tree}).out;
  CHECK(libraries.find(build.string()) == std::string::npos);
  for (const std::string name : {"libcurl", "libopenblas", "libgloo", "libgfortran", "libspdlog"}) {
    for (const std::string& line : lines_of(libraries)) {
      if (line.starts_with("\t" + name)) CHECK_MESSAGE(says(line, tree), line);
    }
  }

  fs::remove(tree + "/bin/parorch-worker-cpu");
  const Finished version = Child({tree + "/bin/parorch", "--version"}).wait();
  CHECK(version.exit_code == 0);
  CHECK(says(version.out, "Gloo"));
  const Finished refused =
      shell(R"(cd "$1"; "$2/bin/parorch" run --model tiny)", {dir.path(), tree});
  CHECK(refused.exit_code == 2);
  CHECK(says(refused.err, "parorch-worker-cpu is not there"));
  CHECK(says(refused.err, "parorch submit"));
  CHECK_FALSE(says(refused.err, "--backend cpu"));
}

TEST_CASE("a worker that does not start gets the remedy for its cause") {
  const TempDir dir;
  fs::copy(built("parorch"), dir / "parorch");
  const std::map<std::string, std::string> remedies = {
      {"error while loading shared libraries: libnccl.so.2", "add its folder to LD_LIBRARY_PATH"},
      {"version GLIBCXX_3.4.30 not found", "unload that compiler's module"},
      {"version GLIBC_2.34 not found", "PARORCH_DEPS=conda"}};
  for (const auto& item : remedies) {
    dir.put("parorch-worker-cuda", "#!/bin/sh\necho " + item.first + " >&2; exit 127\n");
    fs::permissions(dir / "parorch-worker-cuda", fs::perms::owner_all);
    const Finished run =
        Child(Words{dir / "parorch", "run", "--backend", "cuda", "--out", dir / "out"},
              {{"CUDA_VISIBLE_DEVICES", "0"}})
            .wait();
    CHECK(run.exit_code == 2);
    CHECK_MESSAGE((says(run.err, item.first) && says(run.err, item.second)), run.err);
  }
}

TEST_CASE("a driver that is too old is named, and the CPU is not taken in its place") {
  if (!fs::exists(built("parorch-worker-cuda"))) return skip("there is no CUDA worker");
  const TempDir dir;
  const Finished run = shell(R"(cd "$1"; export LD_LIBRARY_PATH=$2:$LD_LIBRARY_PATH
      CUDA_VISIBLE_DEVICES=0 DRIVER_VERSION=11080 "$3" run --model tiny)",
                             {dir.path(), built("old-driver"), built("parorch")});
  CHECK(run.exit_code == 2);
  CHECK_MESSAGE(says(run.err, "the driver serves CUDA 11.8 and this build needs 1"), run.err);
  CHECK(says(run.err, "ask the administrators"));
}

TEST_CASE("a bare name is the user's file, or else a shipped sweep") {
  const TempDir dir;
  const auto list = [&](const std::string& name) {
    return shell(R"(cd "$1"; "$2" sweep "$3" --list --json)", {dir.path(), built("parorch"), name});
  };
  fs::create_directory(dir / "full");
  CHECK(list("full").json().size() == 20);
  CHECK(list("sweeps/full.json").json().size() == 20);
  CHECK(says(list("full.json").err, "is named full"));
  CHECK(says(list("ful").err, "did you mean full?"));
  write_text(dir / "full.json", R"({"defaults": {"model": "tiny"}})");
  CHECK(list("full").json().size() == 1);
}

TEST_CASE("--version lists the back ends and their libraries") {
  const std::string text = parorch_cli({"--version"}).out;
  CHECK(text.starts_with("parorch 0."));
  for (const char* word : {"  cuda ", "  cpu ", "openblas 0.", "Boost 1."})
    CHECK_MESSAGE(says(text, word), text);
  if (fs::exists(built("parorch-worker-cuda"))) CHECK(says(text, "nccl 2."));
}

TEST_CASE("every help has an example and fits 100 columns") {
  const Words names = lines_of(parorch_cli({"--complete", ""}).out);
  CHECK(names.size() > 12);
  for (const std::string& name : names) {
    if (name == "--version") continue;
    const Finished help = parorch_cli(name == "--help" ? Words{name} : Words{name, "--help"});
    CHECK(help.exit_code == 0);
    CHECK_MESSAGE(says(help.out, "Examples:\n  # "), name);
    const auto starts_character = [](unsigned char byte) { return (byte & 0xc0U) != 0x80U; };
    Words lines = lines_of(help.out);
    CHECK_MESSAGE(fs::exists(lines.back().substr(std::string_view("Manual: ").size())),
                  lines.back());
    lines.pop_back();
    for (const std::string& line : lines)
      CHECK_MESSAGE(std::ranges::count_if(line, starts_character) <= 100, line);
  }
}

TEST_CASE("a help has the command's own keys and defaults") {
  const auto help = [](const std::string& command) { return parorch_cli({command, "--help"}).out; };
  CHECK(parorch_cli({"run", "--out", "--help"}).out == help("run"));
  CHECK(says(help("verify"), "config.json [tiny]"));
  CHECK(says(help("probe"), "--threads"));
  CHECK_FALSE(says(help("probe"), "--micro-batch"));
  CHECK_FALSE(says(help("finetune"), "--repeat"));
  CHECK(says(help("submit"), "Usage: parorch submit FILE"));
  for (const char* flag : {"--lr", "--lora-rank", "--topk-ratio", "--graph"})
    CHECK_FALSE(says(help("exec"), flag));
  for (const char* flag : {"--timeout", "--bind", "--fault"}) CHECK_FALSE(says(help("plan"), flag));
  CHECK_FALSE(says(help("comm"), "--micro-batch"));
  const std::string all = help("run");
  for (const Key& key : config_keys())
    CHECK_MESSAGE(says(all, "  " + flag_of(key.name) + " "), key.name);
}

TEST_CASE("without the built-in engine, a user's script is run on the driver's GPUs") {
  const TempDir dir;
  for (const char* program : {"parorch", "parorch-gpus", "parorch-keeper"})
    fs::copy(built(program), dir / program);
  const Environment env = {{"CUDA_VISIBLE_DEVICES", "0,1"},
                           {"LD_LIBRARY_PATH", built("old-driver")}};
  const auto call = [&](const std::string& words) {
    return Child(Words{dir / "parorch"} + words_of(words), env).wait();
  };
  CHECK(says(call("plan --model 125M --ranks 2 --stack fsdp").out, "2 × A40"));
  const Json devices =
      call("exec --json --out " + dir / "out" + " -- true").json()["machine"]["devices"];
  CHECK(devices.size() == 2);
  CHECK(devices[1]["memory_bytes"] == 48'000'000'000);
  const Finished refused = call("run --model tiny --out " + dir / "out");
  CHECK(refused.exit_code == 2);
  CHECK_MESSAGE(says(refused.err, "scripts/quickstart"), refused.err);
}

TEST_CASE("the list of every shipped sweep fits 100 columns") {
  for (const fs::directory_entry& file : fs::directory_iterator("sweeps")) {
    const Finished listed = parorch_cli({"sweep", file.path(), "--list"});
    CHECK(listed.exit_code == 0);
    for (const std::string& line : lines_of(listed.out)) CHECK_MESSAGE(line.size() <= 100, line);
  }
}

TEST_CASE("bash completes commands, flags, values and files") {
  const auto complete = [](const Words& words) {
    return lines_of(shell(R"(. scripts/completions/parorch.bash; set +e
        COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _parorch "$1" "${!#}"
        printf '%s\n' "${COMPREPLY[@]}")",
                          Words{built("parorch")} + words)
                        .out);
  };
  CHECK(complete({"sw"}) == Words{"sweep"});
  CHECK(complete({"run", "--micro"}) == Words{"--micro-batch"});
  CHECK(complete({"run", "--recompute", ""}) == Words{"none", "full", "selective"});
  CHECK(complete({"run", "--strategy", "=", "m"}) == Words{"megatron"});
  CHECK(complete({"run", "--strategy=m"}) == Words{"--strategy=megatron"});
  CHECK(complete({"plan", "--hardware", "H2"}) == Words{"H200"});
  CHECK(complete({"run", "--model", "1."}) == Words{"1.3B"});
  CHECK(complete({"sweep", "q"}) == Words{"quick"});
  CHECK(complete({"sweep", "sweeps/q"}) == Words{"sweeps/quick.json"});
  CHECK(complete({"exec", "--", "READ"}) == Words{"README.md"});
}

TEST_CASE("a build covers the GPUs that its code runs on") {
  for (const int capability : {80, 86, 89, 90, 100, 120})
    CHECK(cuda::covers("80-real 90", capability));
  CHECK_FALSE(cuda::covers("80-real", 90));
  CHECK_FALSE(cuda::covers("86-real 90-real", 80));
  CHECK_FALSE(cuda::covers("90a", 100));
  CHECK(cuda::covers("80-virtual", 90));
  CHECK(cuda::covers("100f", 103));
  CHECK(cuda::covers("native", 86));
}

}  // namespace
}  // namespace parorch::test
