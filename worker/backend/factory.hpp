// What a back end gives the worker's main().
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

}  // namespace parorch
