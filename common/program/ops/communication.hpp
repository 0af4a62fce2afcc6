// Collectives and messages.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/program/tensor.hpp"

namespace parorch {

/// The ranks that a collective spans. `embedding` is the first and last pipeline stage. `data` is
/// the data- and context-parallel ranks, or under hybrid sharding one ZeRO group of them, and
/// `replica` then crosses those groups. `data` has two factors: `expert` shares the experts out,
/// and `expert_data` holds the same ones.
enum class Group : std::uint8_t {
  data,
  tensor,
  pipeline,
  embedding,
  expert,
  expert_data,
  context,
  replica
};
inline constexpr int kGroups = 8;

namespace op {

// Reductions sum. A `part` is whole.count / group size long, and may be this
// rank's own part of `whole`. A `peer` is an index into the group.

struct AllReduce {
  static constexpr std::string_view kName = "all-reduce";
  Group group = Group::data;
  Tensor data;
  void operands(auto /*read*/, auto write) const { write(data); }
};

struct AllGather {
  static constexpr std::string_view kName = "all-gather";
  Group group = Group::data;
  Tensor part, whole;
  void operands(auto read, auto write) const { read(part), write(whole); }
};

/// Leaves the rest of `whole` as it is.
struct ReduceScatter {
  static constexpr std::string_view kName = "reduce-scatter";
  Group group = Group::data;
  Tensor whole, part;
  void operands(auto read, auto write) const { read(whole), write(part); }
};

/// Part i of `from` goes to rank i, and part i of `to` comes from it. The two do not overlap.
struct AllToAll {
  static constexpr std::string_view kName = "all-to-all";
  Group group = Group::expert;
  Tensor from, to;
  void operands(auto read, auto write) const { read(from), write(to); }
};

/// Every rank sends `from` to the one `distance` further round the group, and takes `to` from the
/// one as far back. The two do not overlap.
struct SendReceive {
  static constexpr std::string_view kName = "send-receive";
  Group group = Group::context;
  Tensor from, to;
  int distance = 1;  ///< From 1 to the group's size less 1.
  void operands(auto read, auto write) const { read(from), write(to); }
};

/// May block until the peer reaches its Receive. `tag` names the message for the deadlock check.
struct Send {
  static constexpr std::string_view kName = "send";
  Group group = Group::pipeline;
  Tensor data;
  int peer = 0, tag = 0;
  void operands(auto read, auto /*write*/) const { read(data); }
};

struct Receive {
  static constexpr std::string_view kName = "receive";
  Group group = Group::pipeline;
  Tensor data;
  int peer = 0, tag = 0;
  void operands(auto /*read*/, auto write) const { write(data); }
};

/// Does nothing; its instruction's `after` makes its stream wait.
struct Join {
  static constexpr std::string_view kName = "join";
  void operands(auto /*read*/, auto /*write*/) const {}
};

template <class T>
concept Communication = requires(T op) {
  op.group;
};

}  // namespace op
}  // namespace parorch
