#include "common/finetune/recipe.hpp"

#include <numbers>

namespace parorch {
namespace {

template <class Body, class Field>
void each_field(Body& recipe, Field field) {
  field("steps", recipe.steps);
  field("warmup", recipe.warmup);
  field("decay", recipe.decay);
  field("min_lr", recipe.min_lr);
  field("shuffle", recipe.shuffle);
  field("isolate_records", recipe.isolate_records);
  field("end_ids", recipe.end_ids);
  field("held_out_file", recipe.held_out_file);
  field("held_out_samples", recipe.held_out_samples);
  field("tokens_version", recipe.tokens_version);
  field("eval_steps", recipe.eval_steps);
  field("checkpoint_steps", recipe.checkpoint_steps);
  field("checkpoint_s", recipe.checkpoint_s);
  field("checkpoints", recipe.checkpoints);
  field("save", recipe.save);
  field("save_dtype", recipe.save_dtype);
  field("merge", recipe.merge);
  field("base_model", recipe.base_model);
  field("settings", recipe.settings);
}

}  // namespace

double Recipe::learning_rate(double peak, int step) const {
  if (step < warmup) return peak * (step + 1) / warmup;
  if (decay == Decay::constant) return peak;
  const double done = static_cast<double>(step - warmup) / (steps - warmup);
  const double left =
      decay == Decay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return min_lr + (peak - min_lr) * left;
}

void to_json(Json& json, const Recipe& recipe) {
  each_field(recipe, [&](const char* name, const auto& member) { json[name] = member; });
}

void from_json(const Json& json, Recipe& recipe) {
  each_field(recipe,
             [&]<class T>(const char* name, T& member) { member = json.at(name).get<T>(); });
}

}  // namespace parorch
