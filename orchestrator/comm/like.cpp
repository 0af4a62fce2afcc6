#include "orchestrator/comm/like.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "common/train/mesh.hpp"
#include "common/train/step.hpp"

namespace parorch::comm {
namespace {

using Message = std::tuple<Collective, DType, std::int64_t>;
using Calls = std::map<Message, int>;

/// Nothing for a receive, which is counted as its send.
std::optional<Message> message_of(const Op& operation) {
  const auto of = [](Collective collective, const Tensor& input) {
    return Message(collective, input.type, input.count);
  };
  if (const auto* reduce = std::get_if<op::AllReduce>(&operation))
    return of(Collective::allreduce, reduce->data);
  if (const auto* gather = std::get_if<op::AllGather>(&operation))
    return of(Collective::allgather, gather->part);
  if (const auto* scatter = std::get_if<op::ReduceScatter>(&operation))
    return of(Collective::reducescatter, scatter->whole);
  if (const auto* exchange = std::get_if<op::AllToAll>(&operation))
    return of(Collective::alltoallsingle, exchange->from);
  if (const auto* exchange = std::get_if<op::SendReceive>(&operation))
    return of(Collective::sendrecv, exchange->from);
  if (const auto* send = std::get_if<op::Send>(&operation))
    return of(Collective::sendrecv, send->data);
  return std::nullopt;
}

Element element_of(DType type) {
  if (type == DType::int32) return Element::int32;
  return type == DType::bf16 ? Element::bfloat16 : Element::float32;
}

/// Of the pipeline stage that sends each message most often.
std::map<Group, Calls> count_calls(const Resolved& run) {
  std::map<Group, Calls> most;
  for (int rank = 0; rank < run.config.ranks; rank += run.config.ranks / run.config.pp) {
    std::map<Group, Calls> own;
    for (const Instruction& instruction : build_step(run.config, run.model, rank).step) {
      const auto message = message_of(instruction.op);
      if (!message) continue;
      const Group group = group_of(instruction.op).value();
      most[group][*message] = std::max(most[group][*message], ++own[group][*message]);
    }
  }
  return most;
}

}  // namespace

std::vector<Task> tasks_like(const Resolved& run) {
  std::vector<Task> tasks;
  for (const auto& [group, calls] : count_calls(run)) {
    Task& task = tasks.emplace_back();
    task.group = parorch::name_of(group);
    task.name = run.model.name + " " + strategy_label(run.config);
    for (int rank = 0; rank < run.config.ranks; ++rank) {
      const Ranks members = Mesh(run.config, rank).members(group);
      if (!members.empty() && members.front() == rank) task.benchmark.groups.push_back(members);
    }
    for (const auto& [message, count] : calls) {
      const auto [collective, type, elements] = message;
      task.benchmark.cases.push_back({.collective = collective,
                                      .element = element_of(type),
                                      .count = elements,
                                      .calls_per_step = count});
    }
  }
  if (tasks.empty())
    throw InputError("a step on one rank has no collective; pass --ranks 2 or more");
  return tasks;
}

}  // namespace parorch::comm
