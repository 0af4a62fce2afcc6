// parorch run: its record, its flags, and what it makes of the machine.
#include <doctest/doctest.h>

#include <algorithm>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

Finished run_tiny(const TempDir& out, const std::string& flags) {
  return parorch_cli(
      words_of("run --json --model tiny --backend cpu --warmup 1 --steps 3 " + flags) +
      Words{"--out", out.path()});
}

/// parorch beside a CUDA worker that is this shell script.
struct PretendGpus : TempDir {
  explicit PretendGpus(const std::string& worker) {
    for (const char* name : {"parorch", "parorch-keeper", "parorch-worker-cpu"})
      fs::copy(built(name), *this / name);
    write_text(*this / "parorch-worker-cuda", "#!/bin/sh\n" + worker);
    fs::permissions(*this / "parorch-worker-cuda", fs::perms::owner_all);
  }
  [[nodiscard]] Finished run(const std::string& words) const {
    return Child(
               Words{*this / "parorch"} + words_of(words) + Words{"--json", "--out", *this / "out"},
               {{"CUDA_VISIBLE_DEVICES", "2,3"}})
        .wait();
  }
};

TEST_CASE("a record has parallelism-benchmark's fields, and figures that agree") {
  const TempDir out;
  const Finished run =
      run_tiny(out, "--nproc_per_node 2 --pp_size=2 --batch_size 3 --micro_batch 2 --graph=false");
  REQUIRE_MESSAGE(run.exit_code == 0, run.err);
  const Json record = run.json();
  const Json theirs =
      Json::parse(read_text("tests/data/results/parallelism-benchmark.json")).back();
  for (const auto& item : theirs.items()) CHECK_MESSAGE(record.contains(item.key()), item.key());
  CHECK(record["strategy"] == "megatron_tp1_pp2");
  CHECK(record["num_microbatches"] == 3);
  CHECK(record["config"]["graph"] == false);
  CHECK(record["loss"].size() == 4);
  CHECK(record["arena_bytes"].size() == 2);

  std::vector<double> times = record["step_ms"]["samples"];
  std::ranges::sort(times);
  REQUIRE(times.size() == 3);
  CHECK(record["step_ms"]["median"] == times[1]);
  CHECK(record["throughput_samples_per_sec"].get<double>() == doctest::Approx(6e3 / times[1]));
  CHECK(record["tokens_per_sec"].get<double>() == doctest::Approx(32 * 6e3 / times[1]));
  double parts_gb = 0;
  for (const double part : record["mem_profile"]) parts_gb += part;
  CHECK(record["peak_gpu_mem_gb"].get<double>() == doctest::Approx(parts_gb));
  CHECK(Json::parse(read_text(out / "results.json")) == Json::array({record}));
  CHECK(fs::exists(out.path() / record["logs"].get<std::string>() / "rank1.log"));
}

TEST_CASE("repeats and copies are summed up") {
  const TempDir out;
  const Json record = run_tiny(out, "--repeat 3 --copies 2 --threads 1").json();
  std::vector<double> rates = record["repeats"]["samples"];
  std::ranges::sort(rates);
  REQUIRE(rates.size() == 3);
  CHECK(record["throughput_samples_per_sec"] == rates[1]);
  CHECK(record["repeats"]["best"] == rates[2]);
  CHECK(record["repeats"]["spread"].get<double>() ==
        doctest::Approx((rates[2] - rates[0]) / rates[1]));
  CHECK(record["step_ms"]["samples"].size() == 3 * 2 * 3);
  CHECK(record["concurrency"]["ratio"] > 0);
  CHECK(fs::exists(out.path() / record["logs"].get<std::string>() / "repeat3/copy2/rank0.log"));
}

TEST_CASE("a failure exits with 1 and claims no speed") {
  const TempDir out;
  const Finished run = run_tiny(out, "--copies 2 --memory-limit 1MB");
  CHECK(run.exit_code == 1);
  CHECK(run.json()["status"] == "OOM");
  CHECK(run.json()["throughput_samples_per_sec"].is_null());
}

TEST_CASE("bad input exits with 2 before anything is made") {
  const TempDir dir;
  write_text(dir / "tokens.bin", std::string(200, '\x7f'));
  write_text(dir / "other.json", "{\"mine\": 1}");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"run --micro-bach 2", "did you mean --micro-batch?"},
      {"run --graph false", "--NAME=false"},
      {"run --tp 8", "tp 6"},
      {"run --steps", "--steps"},
      {"run --model tiny --nodes 2", "allocation"},
      {"run --model 1.3B", "--backend cpu"},
      {"run --backend cuda", "none is visible"},
      {"run --model tiny --tokens " + dir / "tokens.bin", "32639"},
      {"run --model tiny --output " + dir / "other.json", "no JSON array"},
      {"exec --ranks 2", "after --"},
      {"exec -- no-such-program", "no-such-program"},
      {"sweep sweeps/full.json", "--dry-run"},
      {"sweep sweeps/quick.json --shard 4/4", "0 to N - 1"},
      {"sweep sweeps/quick.json --retry oops", "OOM"},
      {"run --out --json", "--out needs a value: --out DIR"},
      {"run --model --tp 2", "--model needs a value"},
      {"run --list", "it belongs to sweep, comm"},
      {"run --no-graph", "did you mean --graph=false?"},
      {"run --banana 2", "no known name is like it"},
      {"run --model gpt2", "Hugging Face folder, or id such as"},
      {"run --model tiny --output -", "--output takes a file"},
      {"--model tiny", "the command comes before"},
      {"sweeep", "did you mean sweep?"},
  };
  for (const auto& item : cases) {
    Words words = words_of(item.first);
    words.insert(words.begin() + 1, {"--json", "--out", dir / "out"});
    const Finished run = parorch_cli(words, {{"CUDA_VISIBLE_DEVICES", ""}});
    INFO(item.first, ": ", run.err);
    CHECK(run.exit_code == 2);
    CHECK(run.out.empty());
    CHECK(says(run.err, item.second));
    CHECK_FALSE(fs::exists(dir / "out"));
  }
}

TEST_CASE("ranks share GPUs only when there are too few, and say so") {
  const PretendGpus machine(R"(test "$1" != --describe || echo '{"versions": {"cuda": "13.0"},
      "devices": [{"name": "NVIDIA A40"}, {"name": "NVIDIA A40"}]}' | tr -d '\n'; echo "host=$NCCL_HOSTID" >&2)");
  const Json own = machine.run("run --threads 1").json();
  CHECK(own["gpu"] == "NVIDIA A40");
  CHECK(own["config"]["ranks"] == 2);
  CHECK(own["config"]["dtype"] == "bf16");
  CHECK(column(own["machine"]["devices"], "/handle") == Json{"2", "3"});

  const Finished shared = machine.run("run --tp 4");
  CHECK(shared.json()["timing"] == "shared");
  CHECK(says(shared.err, "4 ranks share 2 GPUs"));
  const fs::path logs = machine.path() / "out" / shared.json()["logs"].get<std::string>();
  CHECK(read_text(logs / "rank0.log") != read_text(logs / "rank2.log"));

  const Finished fp8 = machine.run("run --dtype fp8");
  CHECK(fp8.exit_code == 2);
  CHECK(says(fp8.err, "the NVIDIA A40 has no fp8 matmuls"));

  CHECK(machine.run("run --tp 4 --share-gpus=false").exit_code == 2);
  CHECK(column(machine.run("sweep sweeps/quick.json --share-gpus=false --tp 1 --pp 1").json(),
               "/status") == Json{"invalid", "invalid", "invalid"});
}

TEST_CASE("a GPU that cannot be used is no reason to take the CPU") {
  const PretendGpus machine(
      R"(echo '{"problem": "the driver is too old", "versions": {"cuda": "13.0"}}')");
  const Finished run = machine.run("run --model tiny");
  CHECK(run.exit_code == 2);
  CHECK(says(run.err, "the driver is too old"));
  CHECK(machine.run("run --model tiny --backend cpu --steps 1").exit_code == 0);
}

}  // namespace
}  // namespace parorch::test
