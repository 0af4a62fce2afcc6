// Refuses bad data before any process starts.
#pragma once

#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// Throws InputError if the built-in worker could not train on the config's tokens or load the
/// model's weights and adapter. It reads no weights, only their headers. The layout does not
/// matter.
void check_inputs(const Config& config, const ModelSpec& model);

}  // namespace parorch
