// Refuses bad weights before any process starts.
#pragma once

#include "common/model/spec.hpp"

namespace parorch {

/// Throws InputError if the built-in engine could not load the model's weights and adapter. It
/// reads only their headers. The layout does not matter.
void check_weights(const ModelSpec& model);

}  // namespace parorch
