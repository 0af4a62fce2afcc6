// The back end for NVIDIA GPUs. A rank takes visible device LOCAL_RANK, modulo their number.
#pragma once

#include "worker/backend/factory.hpp"

namespace parorch::cuda {

BackendFactory backend_factory();

}  // namespace parorch::cuda
