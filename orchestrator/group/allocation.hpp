// The nodes of the Slurm allocation that this process is in, and how to start a program on one.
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

/// The same program as a one-task step that has all the job's cores and GPUs on that node, and
/// whose standard streams are srun's, byte for byte.
SpawnRequest through_srun(const SpawnRequest& request, const AllocatedNode& node);

}  // namespace parorch
