// A task of `parorch comm`: what one fresh group measures, and where its ranks sit.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.hpp"
#include "common/collective/benchmark.hpp"
#include "orchestrator/comm/sizes.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch::comm {

/// What a file or the flags ask for, and where: "FILE:LINE: KEY", or "--flag".
template <class Value>
struct Asked {
  Value value{};
  std::string place;  ///< Empty if it was not asked for.
};

struct Task {
  std::string name;
  /// flatview, within_node or across_node; else the name of a training group, with its ranks given.
  std::string group = "flatview";
  Benchmark benchmark;
  std::vector<std::string> notes;

  Asked<int> nodes{1};
  Asked<int> ranks_per_node;  ///< 0 for every GPU, or 2 on the CPU.
  Asked<std::vector<int>> device_ids;
  Asked<std::string> backend;
  std::string library;  ///< The one that a file names.
  std::string scale_up_algorithm, scale_out_algorithm, protocol;

  // What `seat` adds:
  Config config;
  bool pretend_nodes = false;
  std::string algorithm;  ///< As NCCL names it; empty for the library's own choice.

  [[nodiscard]] int node_of(int rank) const { return rank / ranks_per_node.value; }
  /// Whether these ranks' traffic leaves a host.
  [[nodiscard]] bool spans_hosts(const Ranks& ranks) const {
    return !pretend_nodes && node_of(ranks.front()) != node_of(ranks.back());
  }
};

inline constexpr int kMostIterations = 100'000;

const std::vector<std::string>& group_names();

/// Lays the config keys over the task, forms its groups, and notes what runs in place of what we
/// lack. With `listing`, it asks nothing of this machine. Throws InputError.
void seat(Task& task, Host& host, const Json& keys, bool listing);

/// For `run_group`.
RunTask group_task(const Task& task);

/// By our name, or "fp32", "bf16" and the like. Throws InputError.
Element read_element(const std::string& text);

/// Throws InputError unless the bytes are a whole number of elements.
std::int64_t count_of(std::int64_t bytes, Element element);

}  // namespace parorch::comm
