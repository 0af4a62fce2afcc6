#include "orchestrator/finetune/request.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/data/checkpoint.hpp"
#include "common/finetune/samples.hpp"
#include "common/hub/cache.hpp"
#include "common/model/fingerprint.hpp"
#include "common/model/load.hpp"
#include "common/model/lora.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

constexpr int kMostSteps = 1'000'000'000;

/// "12", or "3%" of `whole`, rounded up.
std::int64_t read_part(const std::string& text, std::int64_t whole) {
  try {
    if (!text.ends_with('%')) return static_cast<std::int64_t>(read_integer(text, 0, kMostSteps));
    const double percent = read_number(text.substr(0, text.size() - 1), 0);
    return std::llround(std::ceil(std::min(percent, 1e3) * static_cast<double>(whole) / 100));
  } catch (const InputError&) {
    throw InputError("must be a count, or a share such as 5%, not \"" + text + "\"");
  }
}

void read_checkpoint_period(const std::string& text, Recipe& recipe) {
  try {
    for (const auto& [unit, seconds] : {std::pair("s", 1), {"min", 60}, {"h", 3600}}) {
      if (!text.ends_with(unit)) continue;
      recipe.checkpoint_s = seconds * read_number(text.substr(0, text.rfind(unit)), 0);
      return;
    }
    recipe.checkpoint_steps = static_cast<int>(read_integer(text, 0, kMostSteps));
  } catch (const InputError&) {
    throw InputError("must be steps, or a time such as 30s, 10min or 2h, not \"" + text + "\"");
  }
}

void check_keys(const Resolved& run) {
  if (preset_named(run.config.model)) {
    throw InputError(
        "finetune needs --model FOLDER or ID, of a Hugging Face model; a preset has no weights");
  }
  if (run.model.quantized) {
    throw InputError(fmt::format(
        "{} has a quantization_config, and finetune cannot read quantised weights; give a copy of "
        "the model in bf16",
        run.model.name));
  }
  if (run.config.tokens.empty()) {
    throw InputError(fmt::format(
        "finetune needs --tokens FILE or --data FILE; for tokens, run: {} MODEL TEXT -o FILE",
        shell_word(shipped_path("scripts/make_tokens.py"))));
  }
  for (const char* key : kTimingKeys) {
    if (run.given.contains(key))
      throw InputError(fmt::format("--{} is for timing a config; leave it out of finetune", key));
  }
}

void read_isolation(const Options& options, const Config& config, Recipe& recipe) {
  recipe.isolate_records = options.has("--isolate-records");
  if (!recipe.isolate_records) return;
  const Json json = read_settings_file(config_file_of(config.model));
  const char* key = json.contains("eos_token_id") ? "eos_token_id" : "text_config.eos_token_id";
  for (const Json& id : field(json, key)) {
    if (id.is_number_integer()) recipe.end_ids.push_back(id);
  }
}

void read_held_out(const Options& options, std::int64_t samples, Recipe& recipe) {
  constexpr std::int64_t kUsualMost = 1024;
  if (options.has("--held-out") && options.has("--held-out-tokens"))
    throw InputError("give --held-out or --held-out-tokens, not both");
  if (options.has("--held-out-tokens")) {
    recipe.held_out_file = fs::absolute(options.read("--held-out-tokens", "", read_text));
    return;
  }
  const std::int64_t asked = options.read(
      "--held-out", "5%", [&](const std::string& text) { return read_part(text, samples); });
  recipe.held_out_samples =
      options.has("--held-out") ? asked : std::min({asked, kUsualMost, samples - 1});
  if (recipe.held_out_samples < samples) return;
  throw InputError(
      fmt::format("--held-out takes {} samples, and the tokens make {}; leave some to train on",
                  asked, samples));
}

void read_schedule(const Options& options, const Config& config, int steps_an_epoch,
                   Recipe& recipe) {
  if (options.has("--epochs") && options.has("--steps"))
    throw InputError("give --epochs or --steps, not both");
  const double steps = options.read("--epochs", "1", [&](const std::string& text) {
    // Or 1.1 epochs of 10 steps would be 12.
    const double count = std::ceil(read_number(text, 0) * steps_an_epoch - 1e-9);
    if (count >= 1 && count <= kMostSteps) return count;
    throw InputError(
        fmt::format("must give 1 to {} steps, not {:.0f}", kMostSteps, std::abs(count)));
  });
  recipe.steps = options.count("--steps", static_cast<int>(steps), 1, kMostSteps);
  recipe.warmup = options.read("--warmup", "3%", [&](const std::string& text) {
    const std::int64_t warmup = read_part(text, recipe.steps);
    if (warmup <= recipe.steps) return static_cast<int>(warmup);
    throw InputError(
        fmt::format("is {} steps, and the fine-tune has {}; give fewer, or a share "
                    "such as 3%",
                    warmup, recipe.steps));
  });
  recipe.decay = options.read("--schedule", "cosine", [](const std::string& text) {
    return static_cast<Decay>(read_choice(text, {"cosine", "linear", "constant"}));
  });
  recipe.min_lr = options.read("--min-lr", "0", [&](const std::string& text) {
    if (const double lr = read_number(text, 0); lr <= config.lr) return lr;
    throw InputError(fmt::format("is above the peak, lr {}; lower it", config.lr));
  });
  recipe.shuffle = !options.has("--no-shuffle");
  recipe.eval_steps = options.count("--eval-every", steps_an_epoch, 0, kMostSteps);
  options.read("--checkpoint-every", "10min",
               [&](const std::string& text) { read_checkpoint_period(text, recipe); });
}

void read_lora_saving(const FinetuneRequest& request, const ModelSpec& model, Recipe& recipe) {
  const fs::path named = request.named_model;
  recipe.base_model = named.filename() == "config.json"
                          ? (named.has_parent_path() ? named.parent_path() : ".")
                          : named;
  recipe.merge = request.options.has("--merge");
  if (recipe.merge && !model.lora)
    throw InputError(
        "--merge needs adapters to merge; give --lora-rank or --adapter, or leave it out");
}

/// The same wherever the folder lies, without reading gigabytes.
std::string model_fingerprint(const ModelSpec& model) {
  constexpr std::size_t kProbeBytes = 256;
  std::string text;
  std::vector<std::string> files = files_of(model, WeightSet::base);
  std::ranges::copy(files_of(model, WeightSet::adapter), std::back_inserter(files));
  for (const std::string& path : files) {
    const MappedFile file(path);
    for (const StoredTensor& tensor : read_safetensors(file, "download it again")) {
      text += tensor.bytes.substr(0, kProbeBytes);
      text += tensor.bytes.substr(tensor.bytes.size() / 2, kProbeBytes);
    }
  }
  // Named one by one, so that a member added to ModelSpec orphans no checkpoint.
  const NormSpec& norm = model.layer(0).norm;
  const AttentionSpec& attention = model.layer(0).attention;
  const FeedForwardSpec& feed_forward = model.layer(0).feed_forward;
  const RotarySpec rotary = attention.rotary.value_or(RotarySpec());
  text += fmt::format("{} {} {} {} {} {} {} {} {} {}", model.layers, attention.heads,
                      attention.kv_heads, attention.head_dim, model.width, feed_forward.width,
                      model.vocab, model.tied, norm.eps, rotary.theta);
  const RopeScaling rope = rotary.scaling.value_or(RopeScaling());
  text += fmt::format(" {} {} {} {} {}", model.pad_id, rope.factor, rope.low_freq_factor,
                      rope.high_freq_factor, rope.original_positions);
  return hash_text(text + further_settings(model));
}

Json settings_of(const Resolved& run, const Recipe& recipe, const Samples& training,
                 const Samples& held_out) {
  const Json config = run.config;
  const bool zenflow = run.config.offload == Offload::zenflow;
  Json settings = {
      {"model", model_fingerprint(run.model)},
      {"tokens", training.fingerprint()},
      {"held_out",
       recipe.held_out_file.empty() ? Json(held_out.size()) : Json(held_out.fingerprint())},
      {"steps", recipe.steps},
      {"warmup", recipe.warmup},
      {"schedule", std::array{"cosine", "linear", "constant"}.at(static_cast<int>(recipe.decay))},
      {"min_lr", recipe.min_lr},
      {"shuffle", recipe.shuffle},
      {"zenflow", zenflow}};
  for (const char* key : {"seq", "global_batch", "lr", "weight_decay", "clip", "seed"})
    settings[key] = config[key];
  if (recipe.isolate_records) settings["isolate_records"] = true;
  for (const char* key : kZenFlowKeys) {
    if (zenflow) settings[key] = config[key];
  }
  for (const char* key : {"routing", "capacity_factor", "router_loss"}) {
    if (run.model.has_experts()) settings[key] = config[key];
  }
  if (const auto& lora = run.model.lora) {
    settings["lora_rank"] = lora->rank;
    settings["lora_alpha"] = lora->alpha;
    settings["lora_targets"] = lora_targets(run.model, *lora);
  }
  return settings;
}

std::string summary_of(const FinetuneJob& job, const Samples& training, const Samples& held_out) {
  const Config& config = job.task.run.config;
  std::string text = fmt::format("{} samples of {} tokens", training.size(), config.seq);
  if (training.masked()) {
    text += fmt::format(" ({:.0f}% count in the loss)",
                        100.0 * static_cast<double>(training.targets(0, training.size())) /
                            static_cast<double>(training.size() * config.seq));
  }
  return text + fmt::format(", and {} held out; {} steps of {}, {} an epoch", held_out.size(),
                            job.recipe.steps, config.global_batch, job.steps_an_epoch);
}

}  // namespace

fs::path saved_folder(const FinetuneRequest& request) {
  const fs::path path = request.options.text("--save", request.out / "model");
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path), error);
  if (error) throw InputError(fmt::format("cannot save in {}: {}", path.string(), error.message()));
  return whole.has_filename() ? whole : whole.parent_path();
}

FinetuneJob plan_finetune(Session& session, const FinetuneRequest& request) {
  const Options& options = request.options;
  Json keys = {{"timeout", 0}};
  overlay_keys(keys, request.keys);
  Resolved first = resolve_defaults(keys, session.host.site(keys));
  check_keys(first);
  // Balanced routing, the default for random weights, is for timing: it learns nothing useful.
  if (first.config.routing == Routing::balanced && !first.given.contains("routing")) {
    keys["routing"] = "learned";
    first.config.routing = Routing::learned;
  }
  const Config& config = first.config;

  FinetuneJob job;
  Recipe& recipe = job.recipe;
  read_isolation(options, config, recipe);
  Samples training(config.tokens, config.seq, first.model.vocab, recipe, config.token_type);
  if (training.splits_at_end_tokens()) {
    session.console.notice(fmt::format("there is no {}, so a record ends at each eos_token_id, {}",
                                       offsets_path(config.tokens), Json(recipe.end_ids).dump()));
  }
  read_held_out(options, training.size(), recipe);
  const Samples held_out = held_out_samples(training, recipe, config, first.model.vocab);
  recipe.tokens_version = training.version() + held_out.version();
  job.steps_an_epoch = static_cast<int>(
      std::min<std::int64_t>(ceil_div(training.size(), config.global_batch), kMostSteps));
  read_schedule(options, config, job.steps_an_epoch, recipe);
  recipe.checkpoints = checkpoints_folder(request);
  recipe.save = saved_folder(request);
  recipe.save_dtype = options.read("--save-dtype", config.dtype == DType::bf16 ? "bf16" : "fp32",
                                   [](const std::string& text) {
                                     return static_cast<DType>(read_choice(text, {"fp32", "bf16"}));
                                   });
  read_lora_saving(request, first.model, recipe);
  recipe.settings = settings_of(first, recipe, training, held_out);

  // The record times the steps after the learning rate's warm-up.
  const int untimed = std::min(recipe.warmup, recipe.steps - 1);
  keys["warmup"] = untimed;
  keys["steps"] = recipe.steps - untimed;
  job.task = resolve_task(session, keys);
  Resolved& run = job.task.run;
  run.id = hash_text(run.id + recipe.settings.dump());
  job.task.job[kFinetuneKey] = recipe;
  job.task.is_finetune = true;
  job.summary = summary_of(job, training, held_out);
  return job;
}

}  // namespace parorch
