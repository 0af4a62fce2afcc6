// The real two-node Slurm of cluster.sh, which all the cases of this program share.
#pragma once

#include "tests/support/harness.hpp"

namespace parorch::test {

/// Nodes n1 and n2, with 16 cores, 128 GB and 4 pretend GPUs each, in the partition "test".
class SlurmCluster {
 public:
  /// Starts it on first use. Where it cannot start: skips the running case and gives null.
  static const SlurmCluster* get();

  /// A cluster of its own, for a case that damages it. Only where `get` gives one.
  SlurmCluster();
  ~SlurmCluster();
  SlurmCluster(const SlurmCluster&) = delete;
  SlurmCluster& operator=(const SlurmCluster&) = delete;

  /// The command line that runs `command` where it reaches this cluster and no other.
  [[nodiscard]] Words inside(const Words& command) const;
  Finished run(const Words& command, const Environment& env = {}) const;  // NOLINT(*-nodiscard)
  /// Whether the queue became empty in time.
  [[nodiscard]] bool wait_until_idle(int seconds = 120) const;

 private:
  TempDir folder_;
  Finished start_;
};

}  // namespace parorch::test
