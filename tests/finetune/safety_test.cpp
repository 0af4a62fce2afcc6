// A fine-tune loses no work and trains on nothing damaged, whatever happens around it.
#include <doctest/doctest.h>

#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/support/sweeps.hpp"
#include "tests/training/cases/finetunes.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLongRun = "--epochs 150 --eval-every 0 ";

void overwrite(const std::string& path, std::size_t at, const std::string& bytes) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(at)) << bytes;
}

/// The steps of the whole checkpoints, and -1 for anything else.
std::vector<int> checkpoints_of(const Tuning& tuning) {
  std::vector<int> steps;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(tuning / "out/checkpoints", absent)) {
    const std::string name = entry.path().filename();
    steps.push_back(name.starts_with("step-") ? std::stoi(name.substr(5)) : -1);
  }
  return steps;
}

void await_checkpoint(const Tuning& tuning, int least_step) {
  REQUIRE(eventually([&] {
    return std::ranges::any_of(checkpoints_of(tuning),
                               [&](int step) { return step >= least_step; });
  }));
}

void signal_tree(pid_t pid) {
  std::ifstream children("/proc/" + std::to_string(pid) + "/task/" + std::to_string(pid) +
                         "/children");
  for (pid_t child = 0; children >> child;) signal_tree(child);
  kill(pid, SIGTERM);
}

TEST_CASE("SIGTERM leaves a checkpoint, whether parorch alone gets it or every process") {
  const Tuning tuning("llama-pad");
  const std::string flags = kLongRun + std::string("--ranks 2 --strategy zero3 ");
  tuning.record("alone", flags);
  int step = 0;
  for (const bool all : {false, true}) {
    Child child(tuning.command("out", flags + "--checkpoint-every " + std::to_string(step + 150)));
    await_checkpoint(tuning, step + 150);
    all ? signal_tree(child.pid()) : static_cast<void>(kill(child.pid(), SIGTERM));
    const Finished stopped = child.wait();
    CHECK_MESSAGE(stopped.exit_code == 143, stopped.err);
    REQUIRE(checkpoints_of(tuning).size() == 1);
    CHECK(checkpoints_of(tuning).front() > step + 150);
    step = checkpoints_of(tuning).front();
  }
  CHECK(tuning.record("out", flags)["finetune"]["resumed_from"] == step);
  CHECK(tuning.weights("out") == tuning.weights("alone"));
}

TEST_CASE("a second signal stops a fine-tune that cannot reach its checkpoint") {
  const Tuning tuning("llama-pad");
  Child child(tuning.command("out", "--checkpoint-every 2 --fault hang@0:2 --stall-timeout 0"));
  await_checkpoint(tuning, 2);
  for (int signals = 0; signals < 2; ++signals) {
    usleep(500'000);
    kill(child.pid(), SIGTERM);
  }
  CHECK(child.wait().exit_code == 143);
  CHECK(checkpoints_of(tuning) == std::vector{2});
}

TEST_CASE("a checkpoint with one changed byte does not resume") {
  const Tuning tuning("llama-pad");
  REQUIRE(tuning.run("out", "--ranks 3 --checkpoint-every 4 --fault kill@0:6").exit_code == 1);
  for (const std::string name : {"rank2.safetensors", "checkpoint.json"}) {
    const std::string path = tuning / ("out/checkpoints/step-4/" + name);
    const std::string whole = read_text(path);
    const std::size_t at = name.ends_with("json") ? whole.find("\"loss\":[") + 8 : whole.size() - 9;
    overwrite(path, at, {static_cast<char>(whole[at] ^ 1)});
    const Finished run = tuning.run("out", "--ranks 2");
    CHECK(run.exit_code != 0);
    CHECK_MESSAGE(says(run.err + run.out, name + " is damaged"), run.err);
    CHECK_FALSE(fs::exists(tuning / "out/model"));
    write_text(path, whole);
  }
  CHECK(tuning.record("out")["finetune"]["resumed_from"] == 4);
}

TEST_CASE("tokens that are rewritten end a fine-tune, and those that are touched do not") {
  const Tuning tuning("llama-pad");
  Child child(tuning.command("out", "--epochs 50000 --checkpoint-every 20"));
  await_checkpoint(tuning, 20);
  overwrite(tuning / "tokens.bin", 0, read_text(tuning / "tokens.bin"));
  await_checkpoint(tuning, std::ranges::max(checkpoints_of(tuning)) + 60);
  overwrite(tuning / "tokens.bin", 100, std::string(20, 0));
  CHECK(says(child.wait().json()["error"], "the tokens have changed"));
}

TEST_CASE("a mount point takes the model, and a full disk keeps only what is whole") {
  const Tuning tuning("llama-pad");
  fs::create_directory(tuning / "disk");
  const auto on_disk = [&](const std::string& options, const Words& command,
                           const std::string& listed) {
    const std::string script = "mount -t tmpfs -o " + options +
                               R"( none "$0" || exit 99; "$@" >&2; echo $?; ls -A "$0"/)" + listed;
    return Child(Words{"/bin/sh", "-c", R"(exec unshare -rm sh -c "$@")", "sh", script,
                       tuning / "disk"} +
                 command)
        .wait();
  };
  const Words saving = tuning.command("out", "--save " + tuning / "disk");
  const Finished read_only = on_disk("ro", saving, "");
  if (read_only.out.empty()) return skip("unshare cannot mount a tmpfs here");
  CHECK(read_only.out == "2\n");
  CHECK(on_disk("size=16k", saving, "").out == "1\n");
  const std::string saved = on_disk("rw", saving, "").out;
  CHECK_MESSAGE((saved.starts_with("0\nconfig.json\n") && says(saved, "model.safetensors")), saved);

  REQUIRE(tuning.run("probe", "--checkpoint-every 2 --fault kill@0:3").exit_code == 1);
  const auto room = fs::file_size(tuning / "probe/checkpoints/step-2/rank0.safetensors") * 3 / 2;
  const Finished full = on_disk("size=" + std::to_string(room),
                                tuning.command("disk", "--checkpoint-every 2"), "checkpoints");
  CHECK_MESSAGE(full.out == "1\nstep-2\n", full.err);
  CHECK(says(full.err, "to resume from step 2"));
}

}  // namespace
}  // namespace parorch::test
