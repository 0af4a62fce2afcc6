// The published GPT-2 against transformers. Its 548 MB are fetched by id, once, into the build
// folder; HF_HUB_OFFLINE=1 forbids that, and HF_ENDPOINT names a mirror.
#include <doctest/doctest.h>

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

TEST_CASE("the real GPT-2 gives transformers' loss and gradient norm on real text") {
  const Json expected = Json::parse(read_text("tests/data/pretrained/expected.json"));
  const Finished fetched =
      parorch_cli({"fetch", expected["model"], "--json"}, {{"HF_HUB_CACHE", built("../models")}});
  for (const char* excuse : {"cannot reach", "forbids a download", "(403", "(404", "(429",
                             "try again later", "is not trusted", "parorch-fetch is not there"}) {
    if (fetched.exit_code != 0 && says(fetched.err, excuse)) return skip(fetched.err);
  }
  REQUIRE_MESSAGE(fetched.exit_code == 0, fetched.err);
  const std::string folder = fetched.json()["folder"];
  const TempDir out;
  std::string bytes;
  for (const unsigned id : expected["ids"])
    bytes += {static_cast<char>(id), static_cast<char>(id >> 8U)};
  write_text(out / "tokens.bin", bytes);

  for (const char* layout : {"--ranks 1", "--tp 2"}) {
    const Finished run =
        parorch_cli(words_of("run --json --dtype fp32 --global-batch 1 --warmup 0 --steps 1") +
                    words_of(layout) +
                    Words{"--model", folder, "--tokens", out / "tokens.bin", "--out",
                          out / "results", "--seq", std::to_string(expected["ids"].size() - 1)});
    const Json record = run.json();
    REQUIRE_MESSAGE(record["status"] == "ok", run.err);
    const double loss_error = record["loss"][0].get<double>() - expected["loss"].get<double>();
    const double norm_ratio =
        record["grad_norm"][0].get<double>() / expected["grad_norm"].get<double>();
    std::cout << layout << ": loss off by " << loss_error << ", norm by " << norm_ratio - 1 << '\n';
    CHECK(std::abs(loss_error) < 1e-3);
    CHECK(std::abs(norm_ratio - 1) < 1e-3);
    CHECK(record["parameters"] == 124'439'808);
  }

  // finetune takes the id's own weights.
  const Finished tuned = parorch_cli(
      words_of("finetune --json --dtype fp32 --ranks 1 --global-batch 1 --steps 1 --held-out 0") +
          Words{"--model", expected["model"], "--tokens", out / "tokens.bin", "--out",
                out / "tuned", "--seq", std::to_string(expected["ids"].size() - 1)},
      {{"HF_HUB_CACHE", built("../models")}, {"HF_HUB_OFFLINE", "1"}});
  REQUIRE_MESSAGE(tuned.exit_code == 0, tuned.err);
  CHECK(std::abs(tuned.json()["loss"][0].get<double>() - expected["loss"].get<double>()) < 1e-3);
}

}  // namespace
}  // namespace parorch::test
