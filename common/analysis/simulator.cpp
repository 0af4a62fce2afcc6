#include "common/analysis/simulator.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace parorch {

void Simulator::add_stage(const Program& program, std::span<const double> instruction_ms,
                          StepKinds step_kinds) {
  Stage& stage = stages_.emplace_back();
  stage.jobs.reserve(program.step.size());
  for (const Instruction& instruction : program.step) {
    const bool runs = instruction.runs_on(step_kinds);
    if (runs)
      stage.after.insert(stage.after.end(), instruction.after.begin(), instruction.after.end());
    Job job{.ms = instruction_ms[stage.jobs.size()],
            .after_end = static_cast<int>(stage.after.size()),
            .stream = instruction.stream};
    std::visit(
        [&]<class Body>(const Body& body) {
          if (!runs) return;
          if constexpr (requires { body.peer; }) {
            job.need = Need::peer;
            job.peer = body.peer;
            job.tag = body.tag;
          } else if constexpr (op::Communication<Body>) {
            job.need = body.group == Group::pipeline    ? Need::all_stages
                       : body.group == Group::embedding ? Need::both_ends
                                                        : Need::own_group;
          } else if constexpr (std::is_same_v<Body, op::HostAdamW>) {
            if (!body.detached) job.need = Need::host;
          } else if (job.ms > 0) {
            job.need = std::is_same_v<Body, op::Copy> ? Need::host : Need::device;
          }
        },
        instruction.op);
    stage.jobs.push_back(job);
  }
  stage.head.fill(static_cast<int>(stage.jobs.size()));
  for (int i = static_cast<int>(stage.jobs.size()) - 1; i >= 0; --i)
    stage.jobs[i].next = std::exchange(stage.head[index_of(stage.jobs[i].stream)], i);
}

bool Simulator::is_ready(const Stage& stage, int index) {
  if (index == std::ssize(stage.jobs) || stage.head[index_of(Stream::main)] < index) return false;
  const int first = index == 0 ? 0 : stage.jobs[index - 1].after_end;
  return std::all_of(
      stage.after.begin() + first, stage.after.begin() + stage.jobs[index].after_end,
      [&](int earlier) { return stage.head[index_of(stage.jobs[earlier].stream)] > earlier; });
}

void Simulator::count_idle(Stage& stage) {
  const double ms = totals_.step_ms - std::exchange(stage.counted_to_ms, totals_.step_ms);
  if (stage.computing) return;
  (stage.collectives > 0 ? totals_.exposed_communication_ms
   : stage.offloaded > 0 ? totals_.offload_ms
                         : totals_.bubble_ms) += ms;
  stage.owed_ms = std::max(0.0, stage.owed_ms - ms);
}

void Simulator::start(int stage, const Job& job, double ms) {
  Stage& own = stages_[stage];
  count_idle(own);
  if (job.need == Need::device) {
    own.computing = true;
    totals_.exposed_communication_ms += own.owed_ms;
    ms += std::exchange(own.owed_ms, 0);
  } else if (job.need == Need::host) {
    ++own.offloaded;
  } else {
    own.owed_ms += contention_ * ms;
    own.collectives += job.need == Need::own_group ? 1 : 0;
  }
  endings_.push_back({totals_.step_ms + ms, stage, job.stream});
  std::push_heap(endings_.begin(), endings_.end(), std::greater());
}

void Simulator::meet(int stage, const Job& job) {
  stages_[stage].meeting = &job;
  const int last = static_cast<int>(stages_.size()) - 1;
  const bool message = job.need == Need::peer;
  const int first_party = message ? std::min(stage, job.peer) : 0;
  const int last_party = message ? std::max(stage, job.peer) : last;
  const int stride = job.need == Need::all_stages ? 1 : last_party - first_party;
  double ms = 0;
  for (int party = first_party; party <= last_party; party += stride) {
    const Job* other = stages_[party].meeting;
    if (other == nullptr || other->need != job.need || other->tag != job.tag) return;
    ms = std::max(ms, other->ms);
  }
  for (int party = first_party; party <= last_party; party += stride)
    start(party, *std::exchange(stages_[party].meeting, nullptr), ms);
}

void Simulator::start_ready(int stage) {
  Stage& own = stages_[stage];
  // What takes no time is passed first, so that the device goes to the most urgent stream.
  for (bool moved = true; std::exchange(moved, false);) {
    for (int& head : own.head) {
      for (; head < std::ssize(own.jobs) && own.jobs[head].need == Need::nothing &&
             is_ready(own, head);
           head = own.jobs[head].next) {
        moved = true;
      }
    }
  }
  for (std::size_t stream = 0; stream < kStreams; ++stream) {
    if (own.started[stream] || !is_ready(own, own.head[stream])) continue;
    const Job& job = own.jobs[own.head[stream]];
    if (job.need == Need::device && own.computing) continue;
    own.started[stream] = true;
    if (job.need == Need::device || job.need == Need::host || job.need == Need::own_group) {
      start(stage, job, job.ms);
    } else {
      meet(stage, job);
    }
  }
}

void Simulator::finish(const Ending& ending) {
  Stage& own = stages_[ending.stage];
  totals_.step_ms = ending.ms;
  count_idle(own);
  int& head = own.head[index_of(ending.stream)];
  const Job& job = own.jobs[head];
  if (job.need == Need::device) own.computing = false;
  if (job.need == Need::own_group) --own.collectives;
  if (job.need == Need::host) --own.offloaded;
  own.started[index_of(ending.stream)] = false;
  head = job.next;
  start_ready(ending.stage);
}

SimulatedStep Simulator::run() {
  for (int stage = 0; stage < std::ssize(stages_); ++stage) start_ready(stage);
  while (!endings_.empty()) {
    std::pop_heap(endings_.begin(), endings_.end(), std::greater());
    const Ending ending = endings_.back();
    endings_.pop_back();
    finish(ending);
  }
  for (Stage& stage : stages_) {
    if (std::ranges::min(stage.head) < std::ssize(stage.jobs))
      throw std::logic_error("the simulated stages wait on each other");
    count_idle(stage);
  }
  const auto stages = static_cast<double>(stages_.size());
  return {totals_.step_ms, totals_.exposed_communication_ms / stages, totals_.bubble_ms / stages,
          totals_.offload_ms / stages};
}

}  // namespace parorch
