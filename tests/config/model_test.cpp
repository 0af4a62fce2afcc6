#include <doctest/doctest.h>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/config/resolve.hpp"
#include "common/model/inventory.hpp"
#include "common/model/load.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

/// A reference model's config.json with `changes`, alone in `dir`.
ModelSpec load_changed(const TempDir& dir, const std::string& model, const char* changes) {
  Json json = read_json_file("tests/data/reference/" + model + "/config.json");
  json.update(Json::parse(changes));
  write_text(dir / "config.json", json.dump());
  return load_model(dir.path());
}

TEST_CASE("presets have the published parameter counts") {
  CHECK(parameter_count(resolve_config({{"model", "125M"}, {"seq", 1024}}).model) == 124'439'808);
  CHECK(parameter_count(load_model("LLAMA2-7B")) == 6'738'415'616);
  CHECK(parameter_count(load_model("llama2-13b")) == 13'015'864'320);
  CHECK(parameter_count(load_model("llama3-8b")) == 8'030'261'248);
  CHECK(parameter_count(load_model("llama3.2-1b")) == 1'235'814'400);
  const Json json = load_model("llama3.2-1b");
  CHECK(json["rope_scaling"][0] == 32);
  for (const std::string& name : preset_names()) {
    const ModelSpec& preset = *find_preset(name);
    const ModelSpec passed = spec_from_json(spec_json(preset));
    CHECK(spec_json(passed) == spec_json(preset));
    CHECK(Json(passed) == Json(preset));
  }
}

TEST_CASE("Hugging Face folders give PyTorch's parameter counts") {
  for (const std::string name : {"gpt2-tiny", "llama-tiny"}) {
    const std::string folder = "tests/data/reference/" + name;
    const Resolved run = resolve_config({{"model", folder + "/"}});
    CHECK(parameter_count(run.model) == read_json_file(folder + "/expected.json")["parameters"]);
    CHECK(run.model.name == name);
    CHECK(run.config.seq == run.model.positions);
    CHECK(run.model.weight_files.size() == 1);
    CHECK(load_model(folder + "/config.json").weight_files == run.model.weight_files);
  }
}

TEST_CASE("rotary scaling reads alike from transformers 4 and 5") {
  const TempDir dir;
  const ModelSpec old =
      load_changed(dir, "llama-tiny", R"({"rope_parameters": null, "rope_theta": 5e5,
      "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                       "high_freq_factor": 4, "original_max_position_embeddings": 16}})");
  const ModelSpec current =
      load_changed(dir, "llama-tiny", R"({"rope_parameters": {"rope_theta": 5e5,
      "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
      "original_max_position_embeddings": 16}})");
  CHECK(Json(old) == Json(current));
  CHECK(old.layer(0).attention.rotary->theta == 5e5);
  CHECK(Json(old)["rope_scaling"] == Json{8, 1, 4, 16});
}

TEST_CASE("what is not computed is refused by name") {
  const TempDir dir;
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"gpt2-tiny", R"({"activation_function": "mish"})"},
      {"gpt2-tiny", R"({"scale_attn_by_inverse_layer_idx": true})"},
      {"gpt2-tiny", R"({"architectures": ["GPT2ForSequenceClassification"]})"},
      {"gpt2-tiny", R"({"n_head": 5})"},
      {"gpt2-tiny", R"({"n_layer": 0})"},
      {"llama-tiny", R"({"model_type": "jamba"})"},
      {"llama-tiny", R"({"head_dim": 15})"},
      {"llama-tiny", R"({"rope_scaling": {"factor": 8}})"},
      {"llama-tiny", R"({"rope_parameters": {"full_attention": {"rope_type": "default"}}})"},
      {"llama-tiny", R"({"pad_token_id": 1000000})"},
      {"llama-tiny", R"({"head_dim": 512})"},
      {"llama-tiny", R"({"num_key_value_heads": 3})"},
  };
  for (const auto& item : cases) {
    const std::string name = Json::parse(item.second).begin().key();
    CHECK_THROWS_WITH_AS(load_changed(dir, item.first, item.second),
                         doctest::Contains(name.c_str()), InputError);
  }
  CHECK_THROWS_WITH(load_changed(dir, "llama-tiny", R"({"rope_scaling": {"type": "yarn"}})"),
                    doctest::Contains("yarn"));
}

TEST_CASE("weights are found, or refused, but never passed over") {
  const TempDir dir;
  CHECK(load_changed(dir, "gpt2-tiny", "{}").weight_files.empty());
  write_text(dir / "pytorch_model.bin", "");
  CHECK_THROWS_WITH(load_model(dir.path()), doctest::Contains("pytorch_model.bin"));
  write_text(
      dir / "model.safetensors.index.json",
      R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}})");
  write_text(dir / "1.safetensors", "");
  CHECK_THROWS_WITH(load_model(dir.path()), doctest::Contains("2.safetensors is missing"));
  write_text(dir / "2.safetensors", "");
  CHECK(load_model(dir.path()).weight_files == Words{dir / "1.safetensors", dir / "2.safetensors"});
}

TEST_CASE("only Llama has a padding row, which may count from the end") {
  const TempDir dir;
  const ModelSpec last = load_changed(dir, "llama-tiny", R"({"pad_token_id": -1})");
  CHECK(last.pad_id == last.vocab - 1);
  CHECK(load_changed(dir, "llama-tiny", R"({"pad_token_id": 0})").pad_id == 0);
  CHECK(load_changed(dir, "gpt2-tiny", R"({"pad_token_id": 0})").pad_id == -1);
}

TEST_CASE("a step of too many microbatches is refused") {
  CHECK_NOTHROW(resolve_config({{"model", "10B"}, {"batch", 2048}, {"micro_batch", 1}}));
  CHECK_THROWS_WITH(resolve_config({{"model", "10B"}, {"batch", 100'000}, {"micro_batch", 1}}),
                    doctest::Contains("the most is 2048"));
}

}  // namespace
}  // namespace parorch::test
