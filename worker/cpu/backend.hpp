// The CPU back end: fp32 on OpenBLAS and Gloo.
#pragma once

#include "worker/backend/factory.hpp"

namespace parorch::cpu {

BackendFactory backend_factory();

}  // namespace parorch::cpu
