// The collective benchmark's back end on Gloo.
#pragma once

#include <memory>

#include "worker/backend/interconnect.hpp"

namespace parorch::cpu {

std::unique_ptr<Interconnect> make_interconnect(const InterconnectOptions& options);

}  // namespace parorch::cpu
