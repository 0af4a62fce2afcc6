// What follows from a ModelSpec, also for shapes that no shipped family has.
#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

#include "common/base/words.hpp"
#include "common/model/inventory.hpp"
#include "common/model/load.hpp"
#include "common/train/step.hpp"
#include "manuals_family.inc"

namespace parorch {
namespace {

/// The elements that the ranks update, each tensor's once.
std::int64_t trained_count(const ModelSpec& model) {
  std::int64_t count = 0;
  for (const ParameterSlice& slice : build_step({.seq = 1}, model, 0).slices)
    count += slice.weight.count;
  return count;
}

TEST_CASE("the manual's family counts Gemma 7B's parameters, under transformers' names") {
  const Family family = families::gemma();
  ModelSpec model = family.read(ConfigJson(family.defaults));
  model.family = &family;
  CHECK(parameter_count(model) == 8'537'680'896);
  CHECK(trained_count(model) == parameter_count(model));
  CHECK(name_of(model, layer_tensors(model, 3).back()) == "layers.3.mlp.down_proj.weight");
}

TEST_CASE("one rank's slices are all of DeepSeek-V3, and its selection biases") {
  const ModelSpec model = load_model("deepseek-v3");
  CHECK(trained_count(model) == parameter_count(model) + 58 * 256);
}

TEST_CASE("layers may differ") {
  ModelSpec model = load_model("tiny");
  model.layers = 5;
  const ModelSpec alike = model;
  LayerSpec& other = model.layer_pattern.emplace_back(alike.layer(0));
  other.attention = {.heads = 4, .kv_heads = 2, .head_dim = 6, .rotary = RotarySpec()};
  other.feed_forward = {10, Activation::silu, true};
  other.norm.kind = NormKind::rms_norm;

  const std::int64_t matrices = 64 * (24 + 12 + 12 + 24 + 3 * 10);
  const std::int64_t gpt2_layer = 12 * 64 * 64 + 13 * 64;
  CHECK(parameter_count(model) == parameter_count(alike) + 2 * (matrices + 2 * 64 - gpt2_layer));
  CHECK(trained_count(model) == parameter_count(model));
  CHECK(flops_per_token(model, 8) ==
        6 * (3 * 12 * 64 * 64 + 2 * matrices + 64 * 509) + 12 * (3 * 64 + 2 * 24) * 8);
  CHECK(spec_from_json(spec_json(model)).layer(3).attention.rotary.has_value());

  const Program program = build_step({.seq = 8}, model, 0);
  std::vector<int> rotated;
  for (const Instruction& instruction : program.step) {
    if (std::holds_alternative<op::Rotary>(instruction.op))
      rotated.push_back(instruction.label.layer);
  }
  CHECK(rotated == std::vector{1, 3, 3, 1});
  CHECK(program.constants.size() == 1);
}

TEST_CASE("a job without a model, as of the collective benchmark, has an empty one") {
  CHECK(spec_from_json(spec_json(ModelSpec())).family == nullptr);
}

TEST_CASE("only the families' folder names a family") {
  for (const char* folder : {"common", "orchestrator", "worker"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      const std::filesystem::path& path = entry.path();
      if (!entry.is_regular_file() || path.parent_path().filename() == "families") continue;
      // These list the models that other stacks have.
      if (path.filename().string().starts_with("export_")) continue;
      std::ostringstream text;
      text << std::ifstream(path).rdbuf();
      // Examples are fine, and so is asking for a preset; "llama3" is also a rotary scaling.
      static const std::regex allowed("//.*|as in .*|--model \\S+|find_preset.*|llama3");
      const std::string source = std::regex_replace(lower_case(text.str()), allowed, "");
      for (const Family& family : all_families()) {
        for (const std::string& name : {family.model_type, lower_case(family.title)})
          CHECK_MESSAGE(source.find(name) == std::string::npos, path.string(), " names ", name);
      }
    }
  }
}

}  // namespace
}  // namespace parorch
