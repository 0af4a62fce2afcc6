// This node as hwloc sees it. HWLOC_SYNTHETIC or HWLOC_XMLFILE puts another in its place, on which
// binding is planned and has no effect.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "orchestrator/binding/plan.hpp"

struct hwloc_topology;

namespace parorch {

class Topology {
 public:
  /// Of the calling thread's CPUs and cpuset. `gpu_buses` are in CUDA's order.
  explicit Topology(const std::vector<std::string>& gpu_buses = {});

  [[nodiscard]] const NodeLayout& layout() const { return layout_; }

  /// Binds the calling thread, and so the processes that it starts, and adds to the binding's notes
  /// what did not take effect. Throws std::system_error if the cores are refused.
  void enter(RankBinding& binding) const;
  /// Back to all the layout's cores and any memory.
  void leave() const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
  NodeLayout layout_;
};

}  // namespace parorch
