#include "common/finetune/saved_model.hpp"

#include "common/base/json_file.hpp"
#include "common/finetune/new_folder.hpp"
#include "common/finetune/saved_weights.hpp"
#include "common/hub/cache.hpp"
#include "common/model/family.hpp"
#include "common/model/load.hpp"
#include "common/model/lora.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

void set_stored_type(Json& config, DType type) {
  const char* name = type == DType::fp32 ? "float32" : "bfloat16";
  // transformers 4.56 renamed it.
  if (config.contains("dtype")) config["dtype"] = name;
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = name;
}

Json saved_config(Json config, const ModelSpec& model, DType type) {
  if (model.multimodal && model.weight_files.empty()) {
    // There is no vision tower to keep, so it becomes a language model.
    config = Json(config["text_config"]);
    config.erase("architectures");
    config["model_type"] = model.family->model_type;
    config["tie_word_embeddings"] = model.tied;
  }
  // They are not trained, and so not saved.
  if (model.prediction_layers > 0 && !model.multimodal) {
    config.erase("num_mtp_layers");
    config["num_nextn_predict_layers"] = 0;
  }
  set_stored_type(config, type);
  for (const auto& [key, part] : config.items()) {
    if (key.ends_with("_config") && (part.contains("dtype") || part.contains("torch_dtype")))
      set_stored_type(part, type);
  }
  return config;
}

void copy_files(const fs::path& from, const fs::path& to, std::span<const char* const> names) {
  for (const char* name : names) {
    if (fs::is_regular_file(from / name)) write_file(to / name, MappedFile(from / name).bytes());
  }
}

/// Such as the one for tool calls, which the model may have been tuned on.
void copy_named_templates(const fs::path& from, const fs::path& to) {
  constexpr const char* kFolder = "additional_chat_templates";
  std::error_code absent;
  for (const fs::directory_entry& file : fs::directory_iterator(from / kFolder, absent)) {
    fs::create_directory(to / kFolder);
    copy_files(from / kFolder, to / kFolder, std::array{file.path().filename().c_str()});
  }
}

void save_adapter(const fs::path& folder, const TunedWeights& weights, const LoraSpec& lora,
                  const std::string& base) {
  fs::create_directories(folder);
  write_file(folder / kAdapterConfigFile, adapter_config(weights.model, lora, base).dump(2) + "\n");
  write_adapter_weights(folder / kAdapterWeightsFile, weights);
}

}  // namespace

void save_model(const Snapshot& snapshot, const ModelSpec& model, const fs::path& source,
                const Recipe& recipe, const std::function<void()>& tick) {
  const fs::path config_file = config_file_of(source);
  const fs::path draft = draft_for_saving(recipe.save);
  fs::remove_all(draft);
  fs::create_directories(draft);

  const TunedWeights weights{snapshot, model, recipe.save_dtype, tick};
  // Beside merged weights, transformers would apply the adapter a second time.
  if (model.lora)
    save_adapter(recipe.merge ? draft / "adapter" : draft, weights, *model.lora, recipe.base_model);
  if (!model.lora || recipe.merge) {
    write_file(draft / kConfigFile,
               saved_config(read_json_file(config_file), model, recipe.save_dtype).dump(2) + "\n");
    copy_files(config_file.parent_path(), draft, kProcessorFiles);
    write_model_weights(draft / "model.safetensors", weights);
  }
  copy_files(config_file.parent_path(), draft, kTokenizerFiles);
  copy_named_templates(config_file.parent_path(), draft);
  write_file(draft / kHistoryFile, describe(snapshot.history()).dump() + "\n");
  commit_saved(recipe.save, kHistoryFile);
}

}  // namespace parorch
