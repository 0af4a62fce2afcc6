#include "orchestrator/group/placement.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "orchestrator/binding/topology.hpp"
#include "orchestrator/group/allocation.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

constexpr int kMostUnannouncedRanks = 64;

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
  const int ranks = spec.projected ? spec.projected->ranks : spec.ranks;
  if (ranks > spec.nodes && !own_cores) env["OMP_NUM_THREADS"] = "1";
  // Groups that share a node would clash on the fixed port of NCCL's diagnostic service.
  env["NCCL_RAS_ENABLE"] = "0";
  // Registering buffers while a CUDA graph is captured can hang a later replay across nodes.
  env["NCCL_GRAPH_REGISTER"] = "0";
  const Variables inherited = inherited_environment();
  // As torchrun does, but its value would hide the user's under the variable's former name.
  const std::string former = "NCCL_ASYNC_ERROR_HANDLING";
  if (!inherited.contains(former) && !spec.env.contains(former)) env["TORCH_" + former] = "1";
  std::erase_if(env, [&](const auto& entry) { return inherited.contains(entry.first); });
  if (spec.share_gpus) env["NCCL_IB_DISABLE"] = "1";
  if (spec.share_gpus && spec.nodes == 1) env["NCCL_SOCKET_IFNAME"] = "lo";
  return env;
}

Variables launcher_variables(const GroupSpec& spec, const Variables& place) {
  const int local_ranks = spec.projected ? spec.projected->ranks : spec.ranks / spec.nodes;
  return {{"NODE_RANK", place.at("node_rank")},
          {"PET_NODE_RANK", place.at("node_rank")},
          {"PET_NNODES", std::to_string(spec.nodes)},
          {"PET_NPROC_PER_NODE", std::to_string(local_ranks)},
          {"PET_MASTER_ADDR", place.at("master_addr")},
          {"PET_MASTER_PORT", place.at("master_port")}};
}

/// What torchrun tells all ranks of a node.
Variables torchrun_variables(const GroupSpec& spec, std::size_t node, int master_port) {
  const ProjectedRank seat = spec.projected.value_or(ProjectedRank{
      static_cast<int>(node) * (spec.ranks / spec.nodes), spec.ranks, spec.ranks / spec.nodes});
  return {{"WORLD_SIZE", std::to_string(seat.ranks)},
          {"ROLE_WORLD_SIZE", std::to_string(seat.ranks)},
          {"LOCAL_WORLD_SIZE", std::to_string(seat.node_size)},
          {"GROUP_RANK", std::to_string(seat.rank / seat.node_size)},
          {"GROUP_WORLD_SIZE", std::to_string((seat.ranks - 1) / seat.node_size + 1)},
          {"ROLE_NAME", "default"},
          {"TORCHELASTIC_RUN_ID", fmt::format("parorch-{}", master_port)},
          {"TORCHELASTIC_RESTART_COUNT", "0"},
          {"TORCHELASTIC_MAX_RESTARTS", "0"}};
}

Json ranks_to_start(const GroupSpec& spec, const NodePlan& plan) {
  Json ranks = Json::array();
  for (int local = 0; local < plan.ranks; ++local) {
    const int rank = plan.first_rank + local;
    const std::string told = std::to_string(spec.projected ? spec.projected->rank : rank);
    Variables own = {{"RANK", told}, {"ROLE_RANK", told}, {"LOCAL_RANK", std::to_string(local)}};
    if (spec.share_gpus) own["NCCL_HOSTID"] = fmt::format("parorch-rank-{}", rank);
    ranks.push_back({{"rank", rank}, {"env", own}});
  }
  return ranks;
}

std::vector<std::string> command_at(std::vector<std::string> words, const Variables& place) {
  for (std::string& word : words) {
    for (const auto& [name, value] : place) {
      const std::string mark = launch_placeholder(name);
      for (std::size_t at = word.find(mark); at != std::string::npos; at = word.find(mark))
        word.replace(at, mark.size(), value);
    }
  }
  return words;
}

/// NCCL logs to the C library's standard output and never flushes it, so a rank that is killed
/// would take its last lines with it.
std::vector<std::string> with_line_buffering(const GroupSpec& spec) {
  const Variables inherited = inherited_environment();
  std::vector<std::string> command = spec.command;
  if (spec.env.contains("NCCL_DEBUG") || inherited.contains("NCCL_DEBUG"))
    command.insert(command.begin(), {find_program("stdbuf", inherited), "-oL"});
  return command;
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
                            .arguments = {spec.nodes == 1 ? "--serve" : "--serve-in-step"},
                            .env = inherited,
                            .isolation = Isolation::session};
  // Other nodes' cores are known only to their keepers.
  if (spec.bind && spec.nodes == 1) plan_binding(Topology().layout(), *spec.bind);
  if (spec.nodes == 1)
    return {
        .keepers = keeper, .command = with_line_buffering(spec), .nodes = {{.ranks = spec.ranks}}};

  const std::vector<AllocatedNode> nodes = allocated_nodes(spec.nodes, inherited);
  GroupPlacement placement{.keepers = through_srun(keeper, nodes),
                           .command = with_line_buffering(spec),
                           .master_address = node_address(nodes.front().name)};
  const int each = spec.ranks / spec.nodes;
  for (const AllocatedNode& node : nodes) {
    placement.nodes.push_back({node.name, each * static_cast<int>(placement.nodes.size()), each});
  }
  return placement;
}

std::string launch_order(const GroupSpec& spec, const GroupPlacement& placement, std::size_t node,
                         int master_port) {
  const NodePlan& plan = placement.nodes.at(node);
  const Variables place = {{"node_rank", std::to_string(node)},
                           {"master_addr", placement.master_address},
                           {"master_port", std::to_string(master_port)}};
  Variables env = spec.env;
  env.insert({{"MASTER_ADDR", place.at("master_addr")}, {"MASTER_PORT", place.at("master_port")}});
  if (spec.own_launcher) env.merge(launcher_variables(spec, place));
  if (!spec.ranks_launched()) env.merge(torchrun_variables(spec, node, master_port));
  env.merge(defaults(spec));
  Json order = {{"command", command_at(placement.command, place)},
                {"env", env},
                {"terminal", spec.goal && !spec.goal->pattern.empty()}};
  if (spec.ranks_launched()) {
    // The hook knows a rank by these, so the launcher must not inherit them.
    for (const char* name : {"RANK", "LOCAL_RANK", "WORLD_SIZE", "PARORCH_SEATED"})
      order["env"][name] = nullptr;
    order["ranks"] = Json::array({{{"rank", node}, {"env", Json::object()}}});
    order["most_ranks"] = std::max(plan.ranks, kMostUnannouncedRanks);
  } else {
    order["ranks"] = ranks_to_start(spec, plan);
  }
  if (spec.bind) order["bind"] = *spec.bind;
  std::string bytes;
  Json::to_cbor(order, bytes);
  return bytes;
}

}  // namespace parorch
