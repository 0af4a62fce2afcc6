// train.py and its arguments, for the stacks that leave the model and the loop to a script.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/words.hpp"
#include "common/config/keys.hpp"
#include "common/data/token_formats.hpp"
#include "common/model/family.hpp"
#include "common/model/load.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

constexpr const char* kTrainScript =
#include "train.py.inc"
    ;

/// A preset as transformers' config.json.
Json preset_config(const ModelSpec& model) {
  const Family& family = *model.family;
  Json json = {{"model_type", family.model_type}};
  json.update(Json::parse(std::ranges::find(family.presets, model.name, &Preset::name)->config));
  if (model.learned_positions) json["n_positions"] = model.positions;
  return json;
}

std::string train_model_arguments(const ExportJob& job, Export& exported) {
  if (preset_named(job.config.model) != nullptr) {
    exported.files.push_back({"model.json", json_file_text(preset_config(job.model))});
    return R"(--model "$files/model.json")";
  }
  const std::vector<std::string>& weights = job.model.weight_files;
  if (!weights.empty()) {
    return fmt::format("--model {} --pretrained",
                       shell_word(std::filesystem::path(weights.front()).parent_path()));
  }
  return "--model " + shell_word(job.config.model);
}

/// The script reads any file but a .npy array as raw ids. One that is not here must be that.
std::string token_arguments(const Config& config) {
  std::string words = "--tokens " + shell_word(config.tokens);
  if (config.tokens.ends_with(".npy")) return words;
  if (std::error_code absent; !std::filesystem::exists(config.tokens, absent))
    return words + " --token-type " +
           find_key("token_type")->codec.write(config).get<std::string>();
  const TokenLayout layout = token_layout(MappedFile(config.tokens), config.token_type);
  return fmt::format("{} --token-type {}int{} --token-offset {}", words,
                     layout.is_signed ? "" : "u", 8 * layout.item_bytes, layout.start);
}

}  // namespace

std::vector<std::string> add_train_script(const ExportJob& job, Export& exported,
                                          const std::string& own_script) {
  const Config& config = job.config;
  std::vector<std::string> words = {R"("${TRAIN_SCRIPT:-$files/train.py}")"};
  if (own_script.empty()) {
    exported.files.push_back({"train.py", kTrainScript});
    if (job.model.weight_files.empty()) {
      exported.notes.push_back(
          fmt::format("train.py starts from random weights{}.",
                      preset_named(config.model) != nullptr ? "" : " until it gets --pretrained"));
    }
    if (config.tokens.empty())
      exported.notes.emplace_back("train.py trains on random tokens until it gets --tokens FILE.");
  } else {
    words = {R"("${TRAIN_SCRIPT:?must name your training script}")"};
    exported.notes.push_back("This layout needs your own script, in TRAIN_SCRIPT: one that " +
                             own_script + ".");
  }
  words.push_back(train_model_arguments(job, exported));
  words.push_back(fmt::format("--seq {} --micro-batch {} --accumulate {} --steps {}", config.seq,
                              config.micro_batch, config.microbatches(), job.steps()));
  words.push_back(fmt::format("--lr {} --weight-decay {} --clip {} --grad-dtype {} --seed {}",
                              config.lr, config.weight_decay, config.clip,
                              config.grad_dtype == DType::bf16 ? "bf16" : "fp32", config.seed));
  if (config.recompute != Recompute::none)
    words.emplace_back(config.recompute == Recompute::full ? "--recompute full"
                                                           : "--recompute selective");
  if (config.recompute_layers)
    words.push_back(fmt::format("--recompute-layers {}", *config.recompute_layers));
  if (!config.adapter.empty()) {
    words.push_back("--adapter " + shell_word(config.adapter));
  } else if (config.lora_rank > 0) {
    words.push_back(
        fmt::format("--lora-rank {} --lora-alpha {}", config.lora_rank, config.lora_alpha));
    if (!config.lora_targets.empty())
      words.push_back("--lora-targets " + shell_word(joined(config.lora_targets, ",")));
  }
  if (!config.tokens.empty()) words.push_back(token_arguments(config));
  return words;
}

}  // namespace parorch
