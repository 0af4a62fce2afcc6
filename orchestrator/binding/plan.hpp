// Shares a node's cores out among its ranks. docs/binding.md gives the rules.
#pragma once

#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

struct BindRequest {
  bool apart = false;  ///< Each rank gets cores of its own; else all have the same ones.
  std::string cpus;    ///< `bind_cores`.
  int reserved = 0;
  int ranks = 1;  ///< On the node, of one copy.
  int copies = 1;
  int copy = 0;
  bool on_gpu = false;
  bool split = false;  ///< The launching thread and the optimizer get different cores.
};

void to_json(Json& json, const BindRequest& request);
void from_json(const Json& json, BindRequest& request);

struct PhysicalCore {
  std::vector<int> cpus;  ///< Its hardware threads, as far as they may be used.
  int socket = 0;
  int numa_node = 0;
};

struct GpuPlace {
  std::string bus;  ///< Its PCI address.
  int socket = -1;  ///< -1 if it is no nearer to one than to another.
  int numa_node = 0;
};

/// A node, as far as this process may use it.
struct NodeLayout {
  std::vector<PhysicalCore> cores;  ///< Neighbours in the machine are neighbours here.
  std::vector<GpuPlace> gpus;       ///< In CUDA's order; empty if that is not known.
  std::size_t quota_cpus = 0;       ///< How many CPUs may be busy at once; 0 for all.
};

struct RankBinding {
  std::vector<int> cpus, launch, optimizer;
  int physical_cores = 0;
  std::vector<int> numa_nodes;
  std::string gpu;
  std::vector<std::string> notes;
};

/// The record's entry for a rank, with `notes`.
void to_json(Json& json, const RankBinding& binding);

/// By local rank. Throws InputError if the request leaves too few cores or names others'.
std::vector<RankBinding> plan_binding(const NodeLayout& node, const BindRequest& request);

}  // namespace parorch
