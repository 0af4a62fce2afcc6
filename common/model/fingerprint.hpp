// What stored hashes of a model need beyond its sizes.
#pragma once

#include <string>

#include "common/model/spec.hpp"

namespace parorch {

/// The settings that `to_json` leaves out, LoRA's among them, each only where it is not as in the
/// first two families. So it is empty for those, and their stored hashes stay right.
std::string further_settings(const ModelSpec& model);

}  // namespace parorch
