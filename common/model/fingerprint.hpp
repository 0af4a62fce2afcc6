// What stored hashes of a model need beyond its sizes.
#pragma once

#include <string>

#include "common/model/spec.hpp"

namespace parorch {

/// The settings that `to_json` leaves out, LoRA's among them, each only where it differs from the
/// plainest model's. So it is empty for plain models, and their stored hashes stay right.
std::string further_settings(const ModelSpec& model);

}  // namespace parorch
