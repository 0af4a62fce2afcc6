// From LoRA's config keys to the model's adapters.
#pragma once

#include "common/config/resolve.hpp"

namespace parorch {

/// Sets `run.model.lora`. Throws InputError, except for a command,
/// which may adapt a model in ways that parorch does not know.
void apply_lora_keys(Resolved& run);

}  // namespace parorch
