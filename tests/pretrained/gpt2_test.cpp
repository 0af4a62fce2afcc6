// The published GPT-2 against transformers. Its 548 MB are fetched once, into the build folder;
// HF_HUB_OFFLINE=1 forbids that, and HF_ENDPOINT names a mirror.
#include <doctest/doctest.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

bool fetch(const std::string& model, const fs::path& file) {
  if (fs::exists(file)) return true;
  if (setting("HF_HUB_OFFLINE", "0") != "0") return false;
  const std::string url = setting("HF_ENDPOINT", "https://huggingface.co") + "/" + model +
                          "/resolve/main/" + file.filename().string();
  const std::string part = file.string() + ".part";
  const Words curl = words_of("curl -fsSL --create-dirs --connect-timeout 10 --max-time 300 -o");
  if (Child(curl + Words{part, url}).wait().exit_code != 0) return false;
  fs::rename(part, file);
  return true;
}

TEST_CASE("the real GPT-2 gives transformers' loss and gradient norm on real text") {
  const Json expected = Json::parse(read_text("tests/data/pretrained/expected.json"));
  const fs::path folder = built("../models/gpt2");
  for (const char* file : {"config.json", "model.safetensors"}) {
    if (fetch(expected["model"], folder / file)) continue;
    skip(std::string("cannot download GPT-2's ") + file);
    return;
  }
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
}

}  // namespace
}  // namespace parorch::test
