// The nodes of the Slurm allocation that this process is in, and how to start a program on them.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/process/spawn.hpp"

namespace parorch {

struct AllocatedNode {
  std::string name;
  int gpus = 0;  ///< That the job holds there.
};

/// The first `count`, in Slurm's order. Throws InputError outside an allocation of that many.
std::vector<AllocatedNode> allocated_nodes(int count, const Variables& env);

/// Its NodeAddr: a Slurm name need not be one that resolves.
std::string node_address(const std::string& name);

/// The same program once on each node, with all the job's cores there, and as many GPUs as the node
/// with the fewest has. They are one step, since Slingshot gives each step a network of its own.
/// Each gets all of srun's standard input.
SpawnRequest through_srun(const SpawnRequest& request, const std::vector<AllocatedNode>& nodes);

enum class Preemption : std::uint8_t { none, in_grace_time, over };

/// Of the job that `env` belongs to; `none` outside one, or if Slurm cannot be asked.
Preemption preemption_of(const Variables& env);

}  // namespace parorch
