// Plays a step on a clock. The ranks of a pipeline stage do the same work at the same time, so one
// stands for all: its data, tensor and expert collectives start as soon as it reaches them, and the
// stages meet in their messages and in the collectives between them.
#pragma once

#include <span>
#include <vector>

#include "common/program/program.hpp"

namespace parorch {

struct SimulatedStep {
  double step_ms = 0;
  // Means over the stages. Where a stage computes nothing, it waits for a collective of its own, or
  // else for its host, or else for other stages.
  double exposed_communication_ms = 0;
  double bubble_ms = 0;
  double offload_ms = 0;
};

/// A stage's streams follow Instruction's rules. They share one device, which does one computation
/// at a time, the main stream's first.
class Simulator {
 public:
  /// `contention` is the part of a communication's time that it takes from computation beside it.
  explicit Simulator(double contention = 0) : contention_(contention) {}

  /// In the pipeline's order, with the time of each instruction. It keeps little of the program.
  /// Detached work on the host takes no time here.
  void add_stage(const Program& program, std::span<const double> instruction_ms,
                 StepKinds step_kinds = 0);

  /// Once. Throws std::logic_error if the stages wait on each other for good.
  SimulatedStep run();

 private:
  enum class Need : std::uint8_t { nothing, device, host, own_group, peer, both_ends, all_stages };

  struct Job {
    double ms = 0;
    int next = 0;       ///< On its stream.
    int after_end = 0;  ///< Of its part of Stage::after, which starts where the last job's ends.
    int peer = 0;
    int tag = 0;
    Need need = Need::nothing;
    Stream stream = Stream::main;
  };

  struct Stage {
    std::vector<Job> jobs;
    std::vector<int> after;
    std::array<int, kStreams> head{};  ///< The first job that has not ended.
    std::array<bool, kStreams> started{};
    const Job* meeting = nullptr;  ///< Ready, and waiting for other stages.
    bool computing = false;
    int collectives = 0;
    int offloaded = 0;
    double owed_ms = 0;  ///< To communication, from the next computation.
    double counted_to_ms = 0;
  };

  struct Ending {
    double ms;
    int stage;
    Stream stream;
    bool operator>(const Ending& other) const { return ms > other.ms; }
  };

  [[nodiscard]] static bool is_ready(const Stage& stage, int index);
  void count_idle(Stage& stage);
  void start_ready(int stage);
  void meet(int stage, const Job& job);
  void start(int stage, const Job& job, double ms);
  void finish(const Ending& ending);

  double contention_;
  std::vector<Stage> stages_;
  std::vector<Ending> endings_;  ///< A heap.
  SimulatedStep totals_;         ///< Its `step_ms` is the clock.
};

}  // namespace parorch
