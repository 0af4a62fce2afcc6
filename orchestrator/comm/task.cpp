#include "orchestrator/comm/task.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch::comm {
namespace {

int allocated_nodes() {
  return in_slurm_allocation() ? std::atoi(variable("SLURM_JOB_NUM_NODES").value_or("1").c_str())
                               : 1;
}

void choose_backend(Task& task, Host& host, const Json& keys) {
  if (keys.value("backend", Json()).is_string()) task.backend = {keys["backend"], "--backend"};
  if (task.backend.value.empty() || (keys.contains("backend") && keys["backend"].is_null()))
    task.backend = {host.site(Json::object()).gpus > 0 ? "cuda" : "cpu"};
}

void choose_ranks(Task& task, Host& host, const Json& keys) {
  const auto given = [&](const char* key) { return keys.value(key, Json()).is_number(); };
  if (given("nodes")) task.nodes = {keys["nodes"], "--nodes"};
  if (given("ranks")) {
    const int ranks = keys["ranks"];
    if (ranks % task.nodes.value != 0) {
      throw InputError(fmt::format("{} is {}, and {} ranks do not spread evenly over so many nodes",
                                   task.nodes.place, task.nodes.value, ranks));
    }
    task.ranks_per_node = {ranks / task.nodes.value, "--ranks"};
  }
  if (given("nodes") || given("ranks") || keys.contains("backend")) task.device_ids = {};
  task.pretend_nodes = given("nodes") && task.nodes.value > 1 && allocated_nodes() <= 1;
  if (task.ranks_per_node.value > 0) return;
  const int gpus = task.backend.value == "cuda" ? static_cast<int>(host.gpus().size()) : 0;
  task.ranks_per_node.value = std::max(gpus / (task.pretend_nodes ? task.nodes.value : 1),
                                       task.nodes.value > 1 && gpus > 0 ? 1 : 2);
}

void form_groups(Task& task) {
  if (!task.benchmark.groups.empty()) return;
  const int each = task.ranks_per_node.value;
  for (int rank = 0; rank < each * task.nodes.value; ++rank) {
    const std::size_t group = task.group == "within_node"   ? rank / each
                              : task.group == "across_node" ? rank % each
                                                            : 0;
    if (group == task.benchmark.groups.size()) task.benchmark.groups.emplace_back();
    task.benchmark.groups[group].push_back(rank);
  }
}

void choose_devices(Task& task, Host& host) {
  const bool on_gpu = task.config.backend == BackendKind::cuda;
  if (const std::string& problem = host.worker_problem(task.config.backend); !problem.empty())
    throw InputError(problem);
  const auto present = static_cast<int>(on_gpu ? host.gpus().size() : host.cores().size());
  if (present == 0) {
    throw InputError(task.backend.place +
                     " asks for GPUs, and none is visible here; run it on a node with GPUs, or "
                     "pass --backend cpu");
  }
  if (!task.pretend_nodes && task.nodes.value > allocated_nodes()) {
    throw InputError(fmt::format(
        "{0} is {1}, and there {2} here; run inside `salloc --nodes {1}`, or pass --nodes and "
        "--ranks (on one host, the nodes are then pretend ones)",
        task.nodes.place, task.nodes.value,
        allocated_nodes() > 1 ? fmt::format("are {}", allocated_nodes()) : "is one node"));
  }
  for (const int id : task.device_ids.value) {
    if (id < present) continue;
    throw InputError(fmt::format(
        "{} names {} {}, and those here are 0 to {}; --ranks takes the first ones on each node",
        task.device_ids.place, on_gpu ? "GPU" : "core", id, present - 1));
  }
  for (int rank = 0; rank < task.config.ranks; ++rank) {
    const int slot = task.pretend_nodes ? rank : rank % task.ranks_per_node.value;
    task.benchmark.devices.push_back(!task.device_ids.value.empty() ? task.device_ids.value[slot]
                                     : on_gpu                       ? slot % present
                                                                    : -1);
  }
}

/// The algorithms that NCCL has for a collective.
std::vector<std::string> nccl_algorithms(Collective collective) {
  switch (collective) {
    case Collective::allreduce:
      return {"ring", "tree", "nvls", "nvlstree", "collnetdirect", "collnetchain"};
    case Collective::allgather:
    case Collective::reducescatter:
      return {"ring", "pat", "nvls", "collnetdirect"};
    case Collective::broadcast:
    case Collective::reduce:
      return {"ring"};
    case Collective::alltoall:
    case Collective::alltoallsingle:
    case Collective::gather:
    case Collective::scatter:
    case Collective::barrier:
    case Collective::sendrecv:
      return {};
  }
  __builtin_unreachable();
}

/// NCCL has one algorithm for a whole call, so across nodes the scale-out choice comes first.
void choose_algorithm(Task& task, const std::string& library) {
  const Ranks& group = task.benchmark.groups.front();
  const bool out = task.node_of(group.front()) != task.node_of(group.back());
  const bool up = !out || task.node_of(group[0]) == task.node_of(group[1]);
  std::vector<std::string> lacking;
  for (const std::string& asked :
       {out ? task.scale_out_algorithm : "", up ? task.scale_up_algorithm : ""}) {
    if (asked.empty() || asked == "default" || std::ranges::count(lacking, asked) > 0) continue;
    const std::string name = asked == "double_tree" ? "tree" : asked;
    std::vector<std::string> settings;
    for (const Case& test : task.benchmark.cases) {
      const std::string setting = name_of(test.collective) + ":" + name;
      if (std::ranges::count(nccl_algorithms(test.collective), name) > 0 &&
          std::ranges::count(settings, setting) == 0)
        settings.push_back(setting);
    }
    if (library == "NCCL" && task.algorithm.empty() && !settings.empty()) {
      task.algorithm = name;
      task.config.env["NCCL_ALGO"] = joined(settings, ";");
    } else if (name != task.algorithm) {
      lacking.push_back(asked);
    }
  }
  for (const std::string& asked : lacking) {
    task.notes.push_back(fmt::format("the algorithm {} cannot be had from {} here; {} runs instead",
                                     asked, library,
                                     task.algorithm.empty() ? "its own choice" : task.algorithm));
  }
  if (task.protocol.empty()) return;
  if (library == "NCCL") {
    task.config.env["NCCL_PROTO"] = task.protocol;
  } else {
    task.notes.push_back(fmt::format("Gloo has no protocol {}; it uses TCP", task.protocol));
    task.protocol.clear();
  }
}

}  // namespace

const std::vector<std::string>& group_names() {
  static const std::vector<std::string> names = {"flatview", "within_node", "across_node",
                                                 "combined"};
  return names;
}

void seat(Task& task, Host& host, const Json& keys, bool listing) {
  choose_backend(task, host, keys);
  choose_ranks(task, host, keys);
  Json own = {{"model", "tiny"},
              {"backend", task.backend.value},
              {"ranks", std::int64_t{task.ranks_per_node.value} * task.nodes.value},
              {"nodes", task.pretend_nodes ? 1 : task.nodes.value}};
  for (const char* key : {"env", "timeout", "stall_timeout", "share_gpus"}) {
    if (keys.contains(key)) own[key] = keys[key];
  }
  task.config = resolve_defaults(own, {.in_allocation = in_slurm_allocation()}).config;
  form_groups(task);

  const std::string library = task.backend.value == "cuda" ? "NCCL" : "Gloo";
  if (!task.library.empty() && lower_case(task.library) != lower_case(library))
    task.notes.push_back(fmt::format("{} runs in place of the library {}", library, task.library));
  choose_algorithm(task, library);
  if (task.pretend_nodes) {
    task.notes.push_back(fmt::format(
        "the {} nodes are pretend ones on this host, so no figure says anything of a network",
        task.nodes.value));
  }
  if (task.benchmark.groups.front().size() == 1)
    task.notes.push_back(fmt::format("each {} group has one rank, so nothing is sent", task.group));
  if (!listing) choose_devices(task, host);
}

RunTask group_task(const Task& task) {
  return {.run = {.config = task.config, .given = Json::object()},
          .job = {{kJobKey, task.benchmark}}};
}

Element read_element(const std::string& text) {
  const std::string word = lower_case(text);
  const std::string name = word == "bf16"           ? "bfloat16"
                           : word.starts_with("fp") ? "float" + word.substr(2)
                                                    : word;
  return static_cast<Element>(read_choice(name, element_names()));
}

std::int64_t count_of(std::int64_t bytes, Element element) {
  if (bytes % size_of(element) == 0) return bytes / size_of(element);
  throw InputError(fmt::format("has {} bytes, which is not a whole number of {}; the nearest is {}",
                               bytes, name_of(element), round_up(bytes, size_of(element))));
}

}  // namespace parorch::comm
