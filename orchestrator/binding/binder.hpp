// Starts a node's ranks on their cores.
#pragma once

#include <functional>

#include "orchestrator/binding/topology.hpp"
#include "orchestrator/process/spawn.hpp"

namespace parorch {

class Binder {
 public:
  /// `env` is what the ranks share. Throws InputError if the request cannot be met on this node.
  Binder(const BindRequest& request, const Variables& env);

  /// Adds the rank's cores to its `env`, and calls `spawn` while bound as the rank is to be.
  const RankBinding& start(int local_rank, Variables& env, const std::function<void()>& spawn);

 private:
  bool apart_;
  Topology topology_;
  std::vector<RankBinding> bindings_;
};

}  // namespace parorch
