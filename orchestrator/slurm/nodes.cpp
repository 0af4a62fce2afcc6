#include "orchestrator/slurm/nodes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/base/error.hpp"
#include "orchestrator/slurm/client.hpp"

namespace parorch {

std::map<std::string, std::string> chosen_nodes(const std::string& list,
                                                const std::vector<SbatchOption>& options) {
  const std::string partition = option_value(options, "--partition", "-p");
  if (list == "all" && partition.empty())
    throw InputError("--each-node all means all of a partition; name it with --partition");
  std::map<std::string, std::string> nodes;
  if (list != "all") {
    for (const std::string& name : node_names(list)) nodes[name] = "";
    if (!has_slurm()) return nodes;
  }
  require_slurm();
  const auto states = node_states(partition, option_value(options, "--clusters", "-M"));
  if (list == "all") nodes = states;
  if (nodes.empty()) throw InputError(fmt::format("--each-node {} names no node; see sinfo", list));
  for (auto& [name, obstacle] : nodes) {
    const auto found = states.find(name);
    if (found == states.end()) {
      throw InputError(fmt::format("Slurm has no node {}{}; see sinfo --Node", name,
                                   partition.empty() ? "" : " in the partition " + partition));
    }
    const std::string& state = found->second;
    const auto begins = [&](const char* word) { return state.starts_with(word); };
    const bool unusable =
        state.ends_with('*') ||
        std::ranges::any_of(std::array{"down", "drain", "fail", "inval", "future"}, begins);
    obstacle = unusable ? "Slurm has the node as " + state : "";
  }
  return nodes;
}

}  // namespace parorch
