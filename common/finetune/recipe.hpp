// What `parorch finetune` asks of the worker, beside the config.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/base/json.hpp"
#include "common/base/numbers.hpp"

namespace parorch {

/// A job's key for its Recipe, and the figure under which the first rank reports `resumed_from`,
/// `checkpoint` (the latest one's step) and `held_out`.
inline constexpr const char* kFinetuneKey = "finetune";

/// How the learning rate falls after the warm-up.
enum class Decay : std::uint8_t { cosine, linear, constant };

struct Recipe {
  int steps = 1;
  int warmup = 0;
  Decay decay = Decay::cosine;
  double min_lr = 0;
  bool shuffle = true;
  bool isolate_records = false;
  std::vector<int> end_ids;   ///< The model's. They end the records of a file without offsets.
  std::string held_out_file;  ///< Empty if the held-out samples are the last of `tokens`.
  std::int64_t held_out_samples = 0;  ///< How many of those.
  std::string tokens_version;         ///< Of the files that `settings` has the hashes of.
  int eval_steps = 0;                 ///< 0 for only before and after.
  int checkpoint_steps = 0;           ///< 0 for none by the count, and likewise by the clock.
  double checkpoint_s = 0;
  std::string checkpoints;  ///< Folders, absolute.
  std::string save;
  DType save_dtype = DType::fp32;
  bool merge = false;      ///< Save the whole model with its adapters merged in.
  std::string base_model;  ///< As the user named it, for the adapter's config.
  /// All that decides the weights whatever the layout. A run resumes only one with the same.
  Json settings;

  /// Of a step, counted from 0.
  [[nodiscard]] double learning_rate(double peak, int step) const;
};

void to_json(Json& json, const Recipe& recipe);
void from_json(const Json& json, Recipe& recipe);

}  // namespace parorch
