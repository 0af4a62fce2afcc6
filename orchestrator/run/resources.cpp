#include "orchestrator/run/resources.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"

namespace parorch {
namespace {

std::size_t processes(const Config& config) {
  return static_cast<std::size_t>(ranks_per_node(config)) * static_cast<std::size_t>(config.copies);
}

template <class Item>
std::vector<Item> take_first(std::vector<Item>& items, std::size_t count) {
  const auto end = items.begin() + static_cast<std::ptrdiff_t>(count);
  std::vector<Item> taken(items.begin(), end);
  items.erase(items.begin(), end);
  return taken;
}

}  // namespace

bool timing_is_shared(const Config& config, std::size_t gpus, std::size_t cores) {
  const bool shares_gpu =
      config.copies > 1 || static_cast<std::size_t>(ranks_per_node(config)) > gpus;
  return (config.backend == BackendKind::cuda && shares_gpu) || processes(config) > cores;
}

Resources::Resources(std::vector<Gpu> gpus, std::vector<int> cores, int jobs)
    : free_gpus_(std::move(gpus)),
      free_cores_(std::move(cores)),
      gpus_(free_gpus_.size()),
      cores_(free_cores_.size()),
      jobs_(jobs) {}

std::size_t Resources::gpus_needed(const Config& config) const {
  if (config.backend == BackendKind::cpu) return 0;
  return config.nodes > 1 ? gpus_ : std::min<std::size_t>(config.ranks, gpus_);
}

std::string Resources::shortfall(const Config& config) const {
  if (config.backend == BackendKind::cpu) return "";
  if (!config.share_gpus && static_cast<std::size_t>(ranks_per_node(config)) > gpus_) {
    return fmt::format(
        "{} ranks on a node need a GPU each, and {} can be seen; ask for more GPUs, use "
        "fewer ranks, or let them share with --share-gpus",
        ranks_per_node(config), gpus_);
  }
  if (gpus_needed(config) + lost_gpus_ <= gpus_) return "";
  return fmt::format(
      "{} of the {} GPUs may be held by process {}, which could not be killed; run the "
      "sweep again once it is gone",
      lost_gpus_, gpus_, joined(holders_));
}

std::optional<Grant> Resources::take(const Config& config) {
  std::size_t cores = cores_;
  if (jobs_ > 1 && config.nodes == 1 && !names_cores(config)) {
    cores = std::min(cores_, processes(config) * static_cast<std::size_t>(config.threads));
  }
  const std::size_t gpus = gpus_needed(config);
  if (gpus > free_gpus_.size() || cores > free_cores_.size()) return std::nullopt;
  return Grant{take_first(free_gpus_, gpus), take_first(free_cores_, cores),
               config.nodes == 1 && (jobs_ > 1 || lost_gpus_ > 0)};
}

void Resources::give_back(const Grant& grant, const std::vector<int>& survivors) {
  free_cores_.insert(free_cores_.begin(), grant.cores.begin(), grant.cores.end());
  if (survivors.empty() || grant.gpus.empty()) {
    free_gpus_.insert(free_gpus_.begin(), grant.gpus.begin(), grant.gpus.end());
    return;
  }
  lost_gpus_ += grant.gpus.size();
  for (const int pid : survivors) holders_.push_back(std::to_string(pid));
}

}  // namespace parorch
