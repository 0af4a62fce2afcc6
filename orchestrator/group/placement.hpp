// Where a group's ranks run, and what each is told.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/group/group.hpp"
#include "orchestrator/process/spawn.hpp"

namespace parorch {

struct NodePlan {
  std::string name;  ///< Slurm's; empty for this host.
  int first_rank = 0;
  int ranks = 0;
};

struct GroupPlacement {
  SpawnRequest keepers;  ///< The keeper, or the srun that starts one on each node.
  std::vector<std::string> command;
  std::vector<NodePlan> nodes;
  std::string master_address = "127.0.0.1";
};

/// Throws InputError if the group cannot start.
GroupPlacement place_group(const GroupSpec& spec);

/// The payload of the frame that makes one node's keeper start its ranks.
std::string launch_order(const GroupSpec& spec, const GroupPlacement& placement, std::size_t node,
                         int master_port);

}  // namespace parorch
