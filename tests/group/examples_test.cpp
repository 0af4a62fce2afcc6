// The programs in examples/, as far as a machine without a GPU can run them.
#include <doctest/doctest.h>

#include "tests/group/run_group.hpp"

namespace parorch::test {
namespace {

Json exec_record(const std::string& keys, const Words& command) {
  const TempDir out;
  return parorch_cli(
             Words{"exec", "--json", "--out", out.path()} + words_of(keys) + Words{"--"} + command,
             {{"PYTHONDONTWRITEBYTECODE", "1"}})
      .json();
}

Words with_reporter(const std::string& script) {
  return {"python3", "-c",
          "import sys; sys.path.insert(0, 'examples')\n"
          "from parorch_report import Reporter; parorch = Reporter()\n" +
              script};
}

}  // namespace

TEST_CASE("the Python module fills a record") {
  const Json record = exec_record("--ranks 2 --model tiny --batch 3 --warmup 1", with_reporter(R"(
job = parorch.job()
parorch.report(engine="mine", peak_bytes=2 * 10**9, width=job["model"]["width"])
for step in range(3):
    parorch.progress("train", step)
    parorch.step(step, ms=500 if step == 0 else 100, loss=job["config"]["batch"] - step)
)"));
  REQUIRE_MESSAGE(record.at("status") == "ok", record.dump());
  CHECK(record.at("engine") == "mine");
  CHECK(record.at("loss") == Json{3, 2, 1});
  CHECK(record.at("throughput_samples_per_sec") == 60);
  CHECK(record.at("peak_gpu_mem_gb") == 2);
  CHECK(record.at("figures").at("width") == Json{64, 64});
}

TEST_CASE("the Python module reports a bad loss and a refusal, and is silent outside parorch") {
  CHECK(
      exec_record("--ranks 2", with_reporter("parorch.step(0, loss=float('-inf'))")).at("status") ==
      "diverged");
  const Json refused = exec_record("--ranks 2", with_reporter("parorch.refuse('no tp here')"));
  CHECK(refused.at("status") == "invalid");
  CHECK(refused.at("error") == "no tp here");
  const Words alone = with_reporter("parorch.step(0); print(parorch.job())");
  CHECK(Child(alone, {{"PYTHONDONTWRITEBYTECODE", "1"}}).wait().out == "None\n");
}

TEST_CASE("full-pytorch.json is the full sweep, and finds its programs from any folder") {
  const auto list = [](const std::string& file) {
    return Child({"env", "-C", "/", built("parorch"), "sweep", std::filesystem::absolute(file),
                  "--list", "--json"})
        .wait()
        .json();
  };
  const Json ours = list("sweeps/full.json");
  const Json theirs = list("sweeps/full-pytorch.json");
  REQUIRE(theirs.size() == ours.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    for (const char* key : {"model", "strategy", "tp", "pp", "global_batch", "seq", "recompute"}) {
      CHECK(theirs[i].at(key) == ours[i].at(key));
    }
    const std::filesystem::path program = theirs[i].at("command").at(1).get<std::string>();
    CHECK((program.is_absolute() && std::filesystem::exists(program)));
  }
}

TEST_CASE("the PyTorch example trains the reference model") {
  if (Child({"python3", "-c", "import torch, transformers"}).wait().exit_code != 0) {
    return skip("python3 has no torch and transformers");
  }
  const std::string model = "tests/data/reference/gpt2-tiny";
  const Json expected = Json::parse(read_text(model + "/expected.json")).at("cases").at("clipped");
  for (const std::string strategy : {"zero0", "zero3"}) {
    std::string keys =
        "--backend cpu --ranks 2 --steps 5 --warmup 0 --global-batch 8 --micro-batch 2 "
        "--seq 32 --lr 1e-3 --weight-decay 0.1 --clip 0.5 --strategy ";
    keys.append(strategy).append(" --model ").append(model).append(" --tokens ").append(model);
    const Json record = exec_record(keys + "/tokens.bin", {"python3", "examples/train_pytorch.py"});
    REQUIRE_MESSAGE(record.at("status") == "ok", record.at("error").dump());
    for (std::size_t step = 0; step < 5; ++step) {
      for (const char* figure : {"loss", "grad_norm"}) {
        CHECK(record.at(figure).at(step).get<double>() ==
              doctest::Approx(expected.at(figure).at(step).get<double>()).epsilon(1e-5));
      }
    }
  }
}

}  // namespace parorch::test
