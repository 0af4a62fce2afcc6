// What a model's name means beside a folder of that name, and for a command.
#include <doctest/doctest.h>

#include "common/config/resolve.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

TEST_CASE("a folder hides a newer preset of its name, but not an original one") {
  const std::filesystem::path root = std::filesystem::current_path();
  const TempDir dir;
  for (const char* name : {"Mistral-7B", "llama2-7b"})
    std::filesystem::create_directory_symlink(root / "tests/data/reference/mistral-tiny",
                                              dir / name);
  std::filesystem::current_path(dir.path());
  CHECK(resolve_defaults({{"model", "Mistral-7B"}}).model.width == 32);
  CHECK(resolve_defaults({{"model", "llama2-7b"}}).model.width == 4096);
  std::filesystem::current_path(root);
  CHECK(resolve_defaults({{"model", "Mistral-7B"}}).id ==
        resolve_defaults({{"model", "mistral-7b"}}).id);
}

TEST_CASE("a command uses the keys that it has as placeholders, in any spelling") {
  const auto with = [](const char* word) { return resolve_defaults({{"command", {"x", word}}}); };
  for (const char* word : {"{seq}", "--length={Seq-Len}", "{tp?{seq}}"})
    CHECK_MESSAGE(with(word).passes("seq"), std::string(word));
  for (const char* word : {"${seq}", "{{seq}}", "seq", "{sequence}"})
    CHECK_MESSAGE(!with(word).uses("seq"), std::string(word));
  CHECK(with("{recompute?--flag}").uses("recompute"));
  CHECK(!with("{recompute?--flag}").passes("recompute"));
  CHECK(with("{gpus}").uses("ranks"));
  CHECK(with("{label}").uses("strategy"));
}

TEST_CASE("a command gets a newer model as it was typed, and no limit from it") {
  for (const char* name :
       {"Qwen3-8B", "tests/data/reference/qwen3-tiny", "tests/data/reference/llama-biases"}) {
    const Resolved run =
        resolve_config({{"model", name}, {"command", {"true", "{model}"}}, {"tp", 3}});
    CHECK(run.config.model == name);
    CHECK(run.config.seq == 512);
    CHECK(run.model.layers > 0);
  }
}

}  // namespace
}  // namespace parorch::test
