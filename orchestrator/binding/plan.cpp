#include "orchestrator/binding/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/cpus.hpp"
#include "common/base/error.hpp"

namespace parorch {
namespace {

using Cores = std::vector<PhysicalCore>;

std::vector<int> cpus_of(const Cores& cores) {
  std::vector<int> cpus;
  for (const PhysicalCore& core : cores)
    cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  std::ranges::sort(cpus);
  return cpus;
}

/// In the list's order, with only the hardware threads that it names.
Cores listed_cores(const Cores& usable, const std::string& list) {
  Cores cores;
  std::map<const PhysicalCore*, std::size_t> places;
  std::vector<int> foreign;
  for (const int cpu : parse_cpus(list).value_or(std::vector<int>())) {
    const auto core = std::ranges::find_if(
        usable, [&](const PhysicalCore& each) { return std::ranges::count(each.cpus, cpu) > 0; });
    if (core == usable.end()) {
      foreign.push_back(cpu);
      continue;
    }
    const auto [place, added] = places.emplace(&*core, cores.size());
    if (added) cores.push_back({{}, core->socket, core->numa_node});
    cores[place->second].cpus.push_back(cpu);
  }
  if (foreign.empty()) return cores;
  throw InputError(fmt::format(
      "bind_cores names {}, and only the CPUs {} may be used here; choose among those, or leave "
      "bind_cores out and use --bind auto",
      format_cpus(foreign), format_cpus(cpus_of(usable))));
}

/// Each time the first core of the socket that has most: interrupts favour the first, and the
/// sockets stay even.
void reserve(Cores& cores, int count) {
  for (int i = 0; i < count && !cores.empty(); ++i) {
    std::map<int, int> sizes;
    for (const PhysicalCore& core : cores) ++sizes[core.socket];
    cores.erase(std::ranges::max_element(
        cores, {}, [&](const PhysicalCore& core) { return sizes[core.socket]; }));
  }
}

Cores hardware_threads(const Cores& cores) {
  Cores threads;
  for (const PhysicalCore& core : cores) {
    for (const int cpu : core.cpus) threads.push_back({{cpu}, core.socket, core.numa_node});
  }
  return threads;
}

/// Part `index` of `parts` nearly equal ones; never empty.
Cores share_of(const Cores& cores, std::size_t index, std::size_t parts) {
  const std::size_t begin = cores.size() * index / parts;
  const std::size_t end = std::max(begin + 1, cores.size() * (index + 1) / parts);
  return {cores.begin() + static_cast<std::ptrdiff_t>(begin),
          cores.begin() + static_cast<std::ptrdiff_t>(end)};
}

/// The processes of all copies, each with its GPU's place, in the order of those places.
struct Process {
  std::size_t number = 0;
  GpuPlace gpu;
};

/// Empty if a socket has too few of the cores for the ranks whose GPUs hang on it.
std::vector<Cores> near_shares(const Cores& cores, const std::vector<Process>& processes) {
  constexpr std::size_t kAmple = 4;
  const std::size_t least = std::clamp<std::size_t>(cores.size() / processes.size() / 2, 1, kAmple);
  std::map<int, std::vector<std::size_t>> by_socket;
  for (const Process& process : processes) by_socket[process.gpu.socket].push_back(process.number);
  std::vector<Cores> shares(processes.size());
  for (const auto& entry : by_socket) {
    const std::vector<std::size_t>& numbers = entry.second;
    Cores near = cores;
    std::erase_if(near, [&](const PhysicalCore& core) { return core.socket != entry.first; });
    if (near.size() < least * numbers.size()) return {};
    for (std::size_t i = 0; i < numbers.size(); ++i)
      shares[numbers[i]] = share_of(near, i, numbers.size());
  }
  return shares;
}

std::vector<Cores> share_out(const Cores& cores, std::vector<Process> processes, bool by_place) {
  if (by_place) {
    std::ranges::stable_sort(processes, {}, [](const Process& process) {
      return std::pair(process.gpu.socket, process.gpu.numa_node);
    });
    if (std::vector<Cores> shares = near_shares(cores, processes); !shares.empty()) return shares;
  }
  const Cores units = cores.size() < processes.size() ? hardware_threads(cores) : cores;
  std::vector<Cores> shares(processes.size());
  for (std::size_t i = 0; i < processes.size(); ++i)
    shares[processes[i].number] = share_of(units, i, processes.size());
  return shares;
}

RankBinding binding_of(const Cores& cores, const BindRequest& request) {
  // NCCL's proxy thread spins beside the launching one, where that leaves the optimizer enough.
  constexpr std::size_t kFewestForProxy = 8;
  RankBinding binding{.cpus = cpus_of(cores), .physical_cores = static_cast<int>(cores.size())};
  binding.launch = binding.optimizer = binding.cpus;
  if (request.apart && request.split && cores.size() > 1) {
    const bool proxy = request.on_gpu && request.ranks > 1 && cores.size() >= kFewestForProxy;
    const auto middle = cores.begin() + (proxy ? 2 : 1);
    binding.launch = cpus_of({cores.begin(), middle});
    binding.optimizer = cpus_of({middle, cores.end()});
  }
  std::set<int> nodes;
  for (const PhysicalCore& core : cores) nodes.insert(core.numa_node);
  binding.numa_nodes.assign(nodes.begin(), nodes.end());
  return binding;
}

void note_distance(RankBinding& binding, const Cores& own, const GpuPlace& gpu) {
  binding.gpu = gpu.bus;
  const auto far = [&](const PhysicalCore& core) { return core.socket != gpu.socket; };
  if (gpu.socket < 0 || std::ranges::none_of(own, far)) return;
  binding.notes.emplace_back(
      "some ranks have cores on another socket than their GPU's, which slows copies; allow more "
      "cores there (in Slurm: --gres-flags=enforce-binding), and leave bind_cores out");
}

}  // namespace

void to_json(Json& json, const BindRequest& request) {
  json = {request.apart,  request.cpus, request.reserved, request.ranks,
          request.copies, request.copy, request.on_gpu,   request.split};
}

void from_json(const Json& json, BindRequest& request) {
  request = {json.at(0), json.at(1), json.at(2), json.at(3),
             json.at(4), json.at(5), json.at(6), json.at(7)};
}

void to_json(Json& json, const RankBinding& binding) {
  json = {{"cores", format_cpus(binding.cpus)},
          {"launch_cores", format_cpus(binding.launch)},
          {"optimizer_cores", format_cpus(binding.optimizer)},
          {"numa_nodes", binding.numa_nodes},
          {"gpu", binding.gpu.empty() ? Json() : Json(binding.gpu)},
          {"notes", binding.notes}};
}

std::vector<RankBinding> plan_binding(const NodeLayout& node, const BindRequest& request) {
  const bool listed = !request.cpus.empty();
  Cores cores = listed ? listed_cores(node.cores, request.cpus) : node.cores;
  const std::size_t before = cores.size();
  reserve(cores, request.reserved);
  std::vector<Process> processes(static_cast<std::size_t>(request.ranks) * request.copies);
  const std::size_t cpus = cpus_of(cores).size();
  if ((listed || request.reserved > 0) && cpus < processes.size()) {
    throw InputError(
        fmt::format("{} ranks on a node need a CPU each, and {} {} left: {} {} physical cores, and "
                    "reserve_cores is {}; allow more, or use fewer ranks",
                    processes.size(), cpus, cpus == 1 ? "is" : "are",
                    listed ? "bind_cores names" : "the node offers", before, request.reserved));
  }
  const bool placed = request.on_gpu && !node.gpus.empty();
  for (std::size_t i = 0; i < processes.size(); ++i)
    processes[i] = {i, placed ? node.gpus[i % request.ranks % node.gpus.size()] : GpuPlace()};
  const std::vector<Cores> shares = request.apart ? share_out(cores, processes, placed && !listed)
                                                  : std::vector<Cores>(processes.size(), cores);

  const bool several_sockets = node.cores.front().socket != node.cores.back().socket;
  std::vector<RankBinding> bindings;
  for (int rank = 0; rank < request.ranks; ++rank) {
    const Process& process = processes[request.copy * request.ranks + rank];
    Cores own = shares[process.number];
    const std::size_t most = node.quota_cpus / processes.size();
    const bool capped = request.apart && !listed && node.quota_cpus > 0;
    while (capped && own.size() > 1 && cpus_of(own).size() > most) own.pop_back();
    RankBinding& binding = bindings.emplace_back(binding_of(own, request));
    if (!request.apart) continue;
    note_distance(binding, own, process.gpu);
    if (cores.size() < processes.size()) {
      binding.notes.push_back(fmt::format("{} ranks are bound to {} physical cores, so some share",
                                          processes.size(), cores.size()));
    }
    if (request.on_gpu && several_sockets && !listed && process.gpu.socket < 0) {
      binding.notes.emplace_back(
          "it is not known which socket each GPU is near, so the ranks are bound in order; "
          "`nvidia-smi topo -m` shows what to give as bind_cores");
    }
  }
  return bindings;
}

}  // namespace parorch
