// One set of transformers' `rope_parameters`, as a RotarySpec.
#pragma once

#include <string>

#include "common/model/config_json.hpp"
#include "common/model/spec.hpp"

namespace parorch {

struct RopeContext {
  int head_dim = 0;
  int positions = 0;
  bool partial = false;  ///< The family follows `partial_rotary_factor`.
};

/// Throws an InputError that starts with `section`.
RotarySpec read_rope(const std::string& section, const ConfigJson& rope,
                     const RopeContext& context);

}  // namespace parorch
