// From a config to one rank's program.
#pragma once

#include "common/config/config.hpp"
#include "common/model/spec.hpp"
#include "common/program/program.hpp"

namespace parorch {

/// The config must be a legal layout of the model.
Program build_step(const Config& config, const ModelSpec& model, int rank);

}  // namespace parorch
