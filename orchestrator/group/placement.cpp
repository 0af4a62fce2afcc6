#include "orchestrator/group/placement.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "orchestrator/binding/topology.hpp"
#include "orchestrator/group/allocation.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

std::filesystem::path keeper_program() {
  auto path = own_program().replace_filename("parorch-keeper");
  if (!std::filesystem::exists(path)) {
    throw InputError(fmt::format("{} is missing: build or install parorch again", path.string()));
  }
  return path;
}

/// What the user's own environment may overrule.
Variables defaults(const GroupSpec& spec) {
  // Else a Python rank that is killed takes its last lines with it.
  Variables env = {{"PYTHONUNBUFFERED", "1"}};
  const bool own_cores = spec.bind && spec.bind->apart;
  if (spec.ranks > spec.nodes && !own_cores) env["OMP_NUM_THREADS"] = "1";
  // Groups that share a node would clash on the fixed port of NCCL's diagnostic service.
  env["NCCL_RAS_ENABLE"] = "0";
  const Variables inherited = inherited_environment();
  std::erase_if(env, [&](const auto& entry) { return inherited.contains(entry.first); });
  if (spec.share_gpus) env["NCCL_IB_DISABLE"] = "1";
  if (spec.share_gpus && spec.nodes == 1) env["NCCL_SOCKET_IFNAME"] = "lo";
  return env;
}

}  // namespace

GroupPlacement place_group(const GroupSpec& spec) {
  if (spec.command.empty()) throw InputError("the command is empty");
  if (spec.ranks < 1 || spec.nodes < 1 || spec.ranks % spec.nodes != 0) {
    throw InputError(
        fmt::format("{} ranks do not spread evenly over {} nodes", spec.ranks, spec.nodes));
  }
  const Variables inherited = inherited_environment();
  Variables env = spec.env;
  env.insert(inherited.begin(), inherited.end());
  find_program(spec.command.front(), env);

  const SpawnRequest keeper{.program = keeper_program(),
                            .arguments = {"--serve"},
                            .env = inherited,
                            .isolation = Isolation::session};
  // Other nodes' cores are known only to their keepers.
  if (spec.bind && spec.nodes == 1) plan_binding(Topology().layout(), *spec.bind);
  if (spec.nodes == 1) return {.nodes = {{.keeper = keeper, .ranks = spec.ranks}}};

  const std::vector<AllocatedNode> nodes = allocated_nodes(spec.nodes, inherited);
  GroupPlacement placement{.master_address = node_address(nodes.front().name)};
  const int each = spec.ranks / spec.nodes;
  for (const AllocatedNode& node : nodes) {
    placement.nodes.push_back({node.name, through_srun(keeper, node),
                               each * static_cast<int>(placement.nodes.size()), each});
  }
  return placement;
}

std::string launch_order(const GroupSpec& spec, const GroupPlacement& placement, std::size_t node,
                         int master_port) {
  const NodePlan& plan = placement.nodes.at(node);
  Variables env = {{"WORLD_SIZE", std::to_string(spec.ranks)},
                   {"ROLE_WORLD_SIZE", std::to_string(spec.ranks)},
                   {"LOCAL_WORLD_SIZE", std::to_string(plan.ranks)},
                   {"GROUP_RANK", std::to_string(node)},
                   {"GROUP_WORLD_SIZE", std::to_string(spec.nodes)},
                   {"ROLE_NAME", "default"},
                   {"MASTER_ADDR", placement.master_address},
                   {"MASTER_PORT", std::to_string(master_port)},
                   {"TORCHELASTIC_RUN_ID", fmt::format("parorch-{}", master_port)},
                   {"TORCHELASTIC_RESTART_COUNT", "0"},
                   {"TORCHELASTIC_MAX_RESTARTS", "0"}};
  for (const auto& [name, value] : spec.env) env[name] = value;
  env.merge(defaults(spec));
  Json order = {{"command", spec.command}, {"env", env}, {"ranks", Json::array()}};
  for (int local = 0; local < plan.ranks; ++local) {
    const int rank = plan.first_rank + local;
    Variables own = {{"RANK", std::to_string(rank)},
                     {"ROLE_RANK", std::to_string(rank)},
                     {"LOCAL_RANK", std::to_string(local)}};
    if (spec.share_gpus) own["NCCL_HOSTID"] = fmt::format("parorch-rank-{}", rank);
    order["ranks"].push_back({{"rank", rank}, {"env", own}});
  }
  if (spec.bind) order["bind"] = *spec.bind;
  std::string bytes;
  Json::to_cbor(order, bytes);
  return bytes;
}

}  // namespace parorch
