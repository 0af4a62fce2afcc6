#include "common/model/rope_config.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"

namespace parorch {
namespace {

double needed_number(const ConfigJson& rope, const char* name) {
  if (!rope.has(name)) throw InputError(fmt::format("{} is missing", name));
  return rope.number(name, 0);
}

/// transformers takes 0 for absent in YaRN's options.
double yarn_option(const ConfigJson& rope, const char* name, double usual) {
  return rope.has(name) && rope.json()[name] == 0 ? usual : rope.number(name, usual);
}

void read_yarn(const ConfigJson& rope, RopeScaling& scaling) {
  const auto magnitude = [&](double weight) {
    return scaling.factor <= 1 ? 1 : 0.1 * weight * std::log(scaling.factor) + 1;
  };
  const double mscale = yarn_option(rope, "mscale", 0);
  const double all_dim = yarn_option(rope, "mscale_all_dim", 0);
  scaling.attention_factor = rope.number(
      "attention_factor",
      mscale > 0 && all_dim > 0 ? magnitude(mscale) / magnitude(all_dim) : magnitude(1));
  scaling.beta_fast = yarn_option(rope, "beta_fast", scaling.beta_fast);
  scaling.beta_slow = yarn_option(rope, "beta_slow", scaling.beta_slow);
  scaling.truncate = rope.flag("truncate", true);
}

void read_longrope(const ConfigJson& rope, int pairs, RopeScaling& scaling) {
  scaling.short_factor = rope.numbers("short_factor", pairs);
  scaling.long_factor = rope.numbers("long_factor", pairs);
  const double growth =
      std::log(scaling.factor) / std::log(std::max(scaling.original_positions, 2));
  scaling.attention_factor = rope.number("attention_factor", std::sqrt(1 + std::max(growth, 0.0)));
}

RopeScaling read_scaling(const Json& type, const ConfigJson& rope, int positions, int pairs) {
  if (type == "linear") return {.factor = needed_number(rope, "factor"), .type = RopeType::linear};
  RopeScaling scaling;
  scaling.original_positions = rope.count("original_max_position_embeddings", positions);
  if (type == "llama3") {
    scaling.factor = needed_number(rope, "factor");
    scaling.low_freq_factor = needed_number(rope, "low_freq_factor");
    scaling.high_freq_factor = needed_number(rope, "high_freq_factor");
    if (scaling.high_freq_factor <= scaling.low_freq_factor)
      throw InputError("high_freq_factor must be more than low_freq_factor");
    return scaling;
  }
  scaling.factor = rope.number("factor", 1.0 * positions / scaling.original_positions);
  if (type == "yarn") {
    if (!rope.json().contains("factor")) throw InputError("factor is missing, which yarn needs");
    scaling.type = RopeType::yarn;
    read_yarn(rope, scaling);
  } else {
    scaling.type = RopeType::longrope;
    read_longrope(rope, pairs, scaling);
  }
  return scaling;
}

int rotated_elements(const ConfigJson& rope, const RopeContext& context) {
  if (!context.partial) rope.require("partial_rotary_factor", {1});
  const double share = rope.number("partial_rotary_factor", 1);
  const int rotated = share > 1 ? 0 : static_cast<int>(context.head_dim * share);
  if (rotated > 0 && rotated % 2 == 0) return rotated;
  if (share == 1) {
    throw InputError(fmt::format("head_dim {} is odd; RoPE needs an even size", context.head_dim));
  }
  throw InputError(
      fmt::format("partial_rotary_factor (or rotary_pct) {} of head_dim {} does not give an even "
                  "number of rotary dimensions",
                  share, context.head_dim));
}

void check_rope_keys(const ConfigJson& rope, bool has_type) {
  for (const auto& [key, value] : rope.json().items()) {
    if (value.is_object())
      throw InputError(key +
                       " is not supported; this model_type has one RoPE setting for all layers");
    if (key == "mrope_section") rope.require("mrope_section", {});
    if (has_type || value.is_null() || key == "rope_theta" || key == "partial_rotary_factor" ||
        key == "original_max_position_embeddings") {
      continue;
    }
    throw InputError(fmt::format("it has {} and no rope_type", key));
  }
}

}  // namespace

RotarySpec read_rope(const std::string& section, const ConfigJson& rope,
                     const RopeContext& context) {
  const int rotated = rotated_elements(rope, context);
  return at_place(std::string(section) + ":", [&] {
    const char* type = rope.has("rope_type") ? "rope_type" : "type";
    rope.require(type, {"default", "linear", "llama3", "longrope", "yarn"});
    check_rope_keys(rope, rope.has(type));
    RotarySpec rotary{.theta = rope.number("rope_theta", RotarySpec().theta),
                      .unrotated = context.head_dim - rotated};
    if (rope.has(type) && rope.json()[type] != "default")
      rotary.scaling = read_scaling(rope.json()[type], rope, context.positions, rotated / 2);
    return rotary;
  });
}

}  // namespace parorch
