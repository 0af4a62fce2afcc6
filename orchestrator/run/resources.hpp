// Shares a node's GPUs and cores out among the configs that run at one time.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "orchestrator/host/host.hpp"

namespace parorch {

/// What one config has to itself.
struct Grant {
  std::vector<Gpu> gpus;
  std::vector<int> cores;
  bool restricted = false;  ///< The ranks must be kept from the node's other GPUs and cores.
};

inline int ranks_per_node(const Config& config) { return config.ranks / config.nodes; }

/// Such a config speaks of the whole node's cores, and so runs alone.
inline bool names_cores(const Config& config) {
  return !config.bind_cores.empty() || config.reserve_cores > 0;
}

/// Whether ranks will share a GPU or outnumber the cores, on a node with so many.
bool timing_is_shared(const Config& config, std::size_t gpus, std::size_t cores);

class Resources {
 public:
  /// With one job at a time, each gets all the cores.
  Resources(std::vector<Gpu> gpus, std::vector<int> cores, int jobs);

  /// Why the config could not start even if nothing else ran; empty if it could.
  [[nodiscard]] std::string shortfall(const Config& config) const;

  /// Nothing while too much is taken. A config that needs more than there is gets all of it.
  std::optional<Grant> take(const Config& config);

  /// The GPUs are not handed out again if processes of the config survive.
  void give_back(const Grant& grant, const std::vector<int>& survivors);

 private:
  [[nodiscard]] std::size_t gpus_needed(const Config& config) const;

  std::vector<Gpu> free_gpus_;
  std::vector<int> free_cores_;
  std::size_t gpus_;
  std::size_t cores_;
  int jobs_;
  std::size_t lost_gpus_ = 0;
  std::vector<std::string> holders_;
};

}  // namespace parorch
