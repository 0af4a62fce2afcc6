// The collective benchmark's back end on NCCL.
#pragma once

#include <memory>

#include "worker/backend/interconnect.hpp"

namespace parorch::cuda {

std::unique_ptr<Interconnect> make_interconnect(const InterconnectOptions& options);

}  // namespace parorch::cuda
