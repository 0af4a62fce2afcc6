// The life of one rank, the same on every back end.
#pragma once

#include "worker/backend/factory.hpp"

namespace parorch {

/// The whole of a worker's main().
int worker_main(int argc, char** argv, const BackendFactory& factory);

}  // namespace parorch
