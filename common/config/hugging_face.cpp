#include "common/config/hugging_face.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/words.hpp"
#include "common/config/values.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// One object of config.json, in which null means the same as absent.
class ConfigJson {
 public:
  explicit ConfigJson(const Json& json) : json_(json) {}

  [[nodiscard]] bool has(const char* name) const {
    return json_.contains(name) && !json_[name].is_null();
  }

  [[nodiscard]] int count(const char* name, int usual) const {
    constexpr int kMost = 1 << 24;
    return read(name, usual, [](const Json& value) { return read_integer(value, 1, kMost); });
  }

  /// A row of a table, which like Python's may count from the end; -1 if absent.
  [[nodiscard]] int row(const char* name, int rows) const {
    return read(name, -1, [rows](const Json& value) {
      if (value.is_number_integer() && value < 0 && value >= -rows) return rows + value.get<int>();
      return static_cast<int>(read_integer(value, 0, rows - 1));
    });
  }

  [[nodiscard]] double number(const char* name, double usual) const {
    return read(name, usual, [](const Json& value) { return read_number(value, 1e-30); });
  }

  [[nodiscard]] bool flag(const char* name, bool usual) const {
    return read(name, usual, read_boolean);
  }

  /// Refuses the option unless it is absent or has one of the values that we compute.
  void require(const char* name, const std::vector<Json>& computed) const {
    if (!has(name) || std::ranges::find(computed, json_[name]) != computed.end()) return;
    std::vector<std::string> choices;
    choices.reserve(computed.size());
    for (const Json& value : computed) choices.push_back(value.dump());
    throw InputError(
        fmt::format("{} {} is not supported{}", name, json_[name].dump(),
                    choices.empty() ? "" : "; parorch computes " + joined(choices, " or ")));
  }

 private:
  template <class Value, class Reader>
  [[nodiscard]] Value read(const char* name, Value usual, Reader reader) const {
    try {
      return has(name) ? static_cast<Value>(reader(json_[name])) : usual;
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} {}", name, error.what()));
    }
  }

  const Json& json_;
};

void require_multiple(int whole, const char* whole_name, int part, const char* part_name) {
  if (whole % part == 0) return;
  throw InputError(
      fmt::format("{} {} is no multiple of {} {}", whole_name, whole, part_name, part));
}

/// What is left out has transformers' default.
ModelSpec read_gpt2(const ConfigJson& options) {
  options.require("architectures", {Json::array({"GPT2LMHeadModel"}), Json::array({"GPT2Model"})});
  options.require("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  options.require("scale_attn_weights", {true});
  options.require("scale_attn_by_inverse_layer_idx", {false});
  options.require("add_cross_attention", {false});
  ModelSpec model;
  model.layers = options.count("num_hidden_layers", options.count("n_layer", 12));
  model.heads = model.kv_heads = options.count("num_attention_heads", options.count("n_head", 12));
  model.width = options.count("hidden_size", options.count("n_embd", 768));
  require_multiple(model.width, "n_embd", model.heads, "n_head");
  model.head_dim = model.width / model.heads;
  model.mlp_width = options.count("n_inner", 4 * model.width);
  model.vocab = options.count("vocab_size", 50257);
  model.positions = options.count("max_position_embeddings", options.count("n_positions", 1024));
  model.tied = options.flag("tie_word_embeddings", true);
  model.norm_eps = options.number("layer_norm_epsilon", 1e-5);
  return model;
}

/// transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
void read_rope(const char* section, const Json& json, ModelSpec& model) {
  if (json.is_null()) return;
  if (!json.is_object()) throw InputError("rotary settings must be an object, not " + json.dump());
  const ConfigJson options(json);
  const char* type = options.has("rope_type") ? "rope_type" : "type";
  options.require(type, {"default", "llama3"});
  options.require("partial_rotary_factor", {1});
  model.rope_theta = options.number("rope_theta", model.rope_theta);
  for (const auto& item : json.items()) {
    if (item.value().is_object()) {
      throw InputError(fmt::format("{}.{} is not supported; parorch rotates alike in every layer",
                                   section, item.key()));
    }
    if (options.has(type) || item.value().is_null() || item.key() == "rope_theta" ||
        item.key() == "partial_rotary_factor") {
      continue;
    }
    throw InputError(
        fmt::format(R"({} has {} and no rope_type; parorch computes "default" or "llama3")",
                    section, item.key()));
  }
  if (!options.has(type) || json[type] == "default") return;
  for (const char* name : {"factor", "low_freq_factor", "high_freq_factor"}) {
    if (!options.has(name)) throw InputError(fmt::format("llama3 rotary scaling lacks {}", name));
  }
  const RopeScaling scaling{options.number("factor", 0), options.number("low_freq_factor", 0),
                            options.number("high_freq_factor", 0),
                            options.count("original_max_position_embeddings", model.positions)};
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    throw InputError("high_freq_factor must be more than low_freq_factor");
  }
  model.rope_scaling = scaling;
}

ModelSpec read_llama(const Json& json) {
  const ConfigJson options(json);
  options.require("architectures",
                  {Json::array({"LlamaForCausalLM"}), Json::array({"LLaMAForCausalLM"})});
  options.require("hidden_act", {"silu", "swish"});
  for (const char* name : {"attention_bias", "mlp_bias", "rope_interleaved"})
    options.require(name, {false});
  options.require("partial_rotary_factor", {1});
  options.require("sliding_window", {});
  ModelSpec model{.family = Family::llama};
  model.layers = options.count("num_hidden_layers", 32);
  model.heads = options.count("num_attention_heads", 32);
  model.kv_heads = options.count("num_key_value_heads", model.heads);
  require_multiple(model.heads, "num_attention_heads", model.kv_heads, "num_key_value_heads");
  model.width = options.count("hidden_size", 4096);
  if (!options.has("head_dim"))
    require_multiple(model.width, "hidden_size", model.heads, "num_attention_heads");
  model.head_dim = options.count("head_dim", model.width / model.heads);
  if (model.head_dim % 2 != 0) {
    throw InputError(
        fmt::format("head_dim {} is odd, and rotary embeddings turn pairs", model.head_dim));
  }
  model.mlp_width = options.count("intermediate_size", 11008);
  model.vocab = options.count("vocab_size", 32000);
  model.pad_id = options.row("pad_token_id", model.vocab);
  model.positions = options.count("max_position_embeddings", 2048);
  model.tied = options.flag("tie_word_embeddings", false);
  model.norm_eps = options.number("rms_norm_eps", 1e-6);
  model.rope_theta = options.number("rope_theta", model.rope_theta);
  for (const char* name : {"rope_parameters", "rope_scaling"})
    read_rope(name, json.value(name, Json()), model);
  return model;
}

ModelSpec read_shape(const Json& json) {
  const ConfigJson options(json);
  if (!options.has("model_type"))
    throw InputError("it has no model_type, so it is no Hugging Face config");
  options.require("model_type", {"gpt2", "llama"});
  options.require("quantization_config", {});
  options.require("auto_map", {});
  options.require("pruned_heads", {Json::object()});
  options.require("is_causal", {true});
  ModelSpec model = json["model_type"] == "gpt2" ? read_gpt2(options) : read_llama(json);
  model.init_std = options.number("initializer_range", model.init_std);
  constexpr int kMostHeadDim = 256;
  if (model.head_dim > kMostHeadDim) {
    throw InputError(
        fmt::format("head_dim {} is not supported; the most is {}", model.head_dim, kMostHeadDim));
  }
  return model;
}

std::vector<std::string> shard_files(const fs::path& index) {
  const Json json = read_json_file(index);
  if (!json.contains("weight_map") || json["weight_map"].empty()) {
    throw InputError(fmt::format("{} has no weight_map", index.string()));
  }
  std::set<std::string> files;
  for (const Json& name : json["weight_map"]) files.insert(index.parent_path() / plain_text(name));
  for (const std::string& file : files) {
    if (fs::exists(file)) continue;
    throw InputError(fmt::format("{} is missing, though {} lists it; download it again", file,
                                 index.filename().string()));
  }
  return {files.begin(), files.end()};
}

std::vector<std::string> weight_files(const fs::path& folder) {
  if (const fs::path single = folder / "model.safetensors"; fs::exists(single)) return {single};
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) {
    return shard_files(index);
  }
  const std::set<std::string> formats = {".safetensors", ".pt", ".pth",    ".ckpt",
                                         ".gguf",        ".h5", ".msgpack"};
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool pickled = name.find("model") != std::string::npos && name.ends_with(".bin");
    if (!pickled && !formats.contains(entry.path().extension())) continue;
    throw InputError(fmt::format(
        "{} holds weights that parorch cannot read; it needs model.safetensors, or "
        "model.safetensors.index.json and its shards, as save_pretrained() writes them. For random "
        "weights, copy config.json to a folder of its own",
        entry.path().string()));
  }
  return {};
}

/// The Hub's cache keeps a model in models--OWNER--NAME/snapshots/REVISION.
std::string folder_name(const fs::path& folder) {
  const std::string cached = folder.parent_path().parent_path().filename();
  if (cached.starts_with("models--")) return cached.substr(cached.rfind("--") + 2);
  return folder.filename();
}

}  // namespace

ModelSpec load_hugging_face(const fs::path& path) {
  const fs::path file =
      fs::absolute(fs::is_directory(path) ? path / "config.json" : path).lexically_normal();
  if (file.extension() == ".safetensors") {
    throw InputError(fmt::format("{} holds only weights; name its folder", file.string()));
  }
  const Json json = read_settings_file(file);
  ModelSpec model;
  try {
    model = read_shape(json);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", file.string(), error.what()));
  }
  const bool in_own_folder = file.filename() == "config.json";
  model.name = in_own_folder ? folder_name(file.parent_path()) : file.stem().string();
  if (in_own_folder) model.weight_files = weight_files(file.parent_path());
  return model;
}

}  // namespace parorch
