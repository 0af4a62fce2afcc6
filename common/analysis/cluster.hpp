// A cluster in a few plain fields: a built-in GPU, and what differs from that GPU's profile.
#pragma once

#include "common/analysis/hardware.hpp"

namespace parorch {

/// `json` is an object with `gpu`; docs/hardware.md lists the others. Throws InputError.
Hardware cluster_hardware(const Json& json, const std::string& default_name);

}  // namespace parorch
