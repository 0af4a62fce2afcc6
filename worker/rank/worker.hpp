// The life of one rank, the same on every back end.
#pragma once

#include <functional>
#include <memory>

#include "worker/backend/backend.hpp"
#include "worker/backend/interconnect.hpp"

namespace parorch {

struct BackendFactory {
  /// For `--describe`: {"devices": [{"name", "uuid", "memory_bytes", "capability"}], "versions":
  /// {library: version}}, with "problem" in place of devices that are there but cannot be used.
  std::function<Json()> describe;
  std::function<std::unique_ptr<Backend>(const BackendOptions&)> create;
  std::function<std::unique_ptr<Interconnect>(const InterconnectOptions&)> create_interconnect;
};

/// The whole of a worker's main().
int worker_main(int argc, char** argv, const BackendFactory& factory);

}  // namespace parorch
