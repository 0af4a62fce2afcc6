#include "common/plan/predict.hpp"

#include <algorithm>
#include <limits>

#include "common/config/stack.hpp"
#include "common/model/load.hpp"
#include "common/program/memory_plan.hpp"
#include "common/train/step.hpp"
#include "common/train/step_kinds.hpp"

namespace parorch {
namespace {

std::int64_t library_bytes(const Config& config, const Hardware& hardware, int groups) {
  return hardware.library_bytes + nccl_bytes(config, hardware, groups);
}

/// Plays each kind of step of a window, which without ZenFlow is one step.
class WindowSimulator {
 public:
  WindowSimulator(const Config& config, double contention)
      : steps_(config.offload == Offload::zenflow ? config.update_interval : 1) {
    const auto add = [&](int step, int count) {
      const StepKinds step_kinds = step_kinds_of(config, config.full_warm_up_rounds + step);
      if (count > 0)
        kinds_.push_back(
            {static_cast<StepKinds>(step_kinds & ~kSelects), count, Simulator(contention)});
    };
    add(steps_ - 1, 1);
    add(0, std::min(1, steps_ - 1));
    add(1, steps_ - 2);
  }

  void add_stage(const Program& program, std::span<const double> instruction_ms) {
    for (Kind& kind : kinds_) kind.simulator.add_stage(program, instruction_ms, kind.step_kinds);
    double ms = 0;
    for (std::size_t i = 0; i < program.step.size(); ++i) {
      const auto* update = std::get_if<op::HostAdamW>(&program.step[i].op);
      if (update != nullptr && update->detached) ms += instruction_ms[i];
    }
    detached_ms_ = std::max(detached_ms_, ms);
  }

  SimulatedStep run() {
    SimulatedStep mean;
    for (Kind& kind : kinds_) {
      const SimulatedStep step = kind.simulator.run();
      for (const auto part : {&SimulatedStep::step_ms, &SimulatedStep::exposed_communication_ms,
                              &SimulatedStep::bubble_ms, &SimulatedStep::offload_ms}) {
        mean.*part += step.*part * kind.count / steps_;
      }
    }
    // A window cannot be shorter than the host's work that runs beside it.
    const double stall_ms = std::max(0.0, detached_ms_ / steps_ - mean.step_ms);
    mean.step_ms += stall_ms;
    mean.offload_ms += stall_ms;
    return mean;
  }

 private:
  struct Kind {
    StepKinds step_kinds;
    int count;
    Simulator simulator;
  };

  int steps_;
  std::vector<Kind> kinds_;
  double detached_ms_ = 0;
};

}  // namespace

int group_count(const Program& program) {
  return static_cast<int>(
      std::ranges::count_if(program.groups, [](auto& g) { return !g.empty(); }));
}

StageMemory memory_of(const Program& program) {
  const MemoryPlan plan = plan_memory(program);
  return {plan.arena_bytes, plan.kind_bytes, group_count(program), plan.host_bytes};
}

StageMemory fullest_memory(const Config& config, const ModelSpec& model) {
  StageMemory fullest;
  for (int stage = 0; stage < config.pp; ++stage) {
    const StageMemory memory = memory_of(build_step(config, model, rank_of_stage(config, stage)));
    if (memory.arena_bytes > fullest.arena_bytes) fullest = memory;
  }
  return fullest;
}

int node_size(const Config& config, const Hardware& hardware) {
  return config.nodes > 1 ? config.ranks / config.nodes
                          : std::min(config.ranks, hardware.devices_per_node);
}

std::int64_t peer_buffer_bytes(const Config& config, const Hardware& hardware) {
  // From NCCL's source: NVLS has 16 channels of 2 MiB for each of a group's ranks on the node.
  constexpr std::int64_t kNvlsRankBytes = std::int64_t{32} << 20;
  // From its issue 1685: sends over NVLink connect 32 channels of 12 MiB to each peer.
  constexpr std::int64_t kPeerBytes = std::int64_t{384} << 20;
  std::int64_t bytes = 0;
  const int node = node_size(config, hardware);
  const auto on_node = [&](int size, int stride) { return std::clamp(node / stride, 1, size); };
  if (hardware.nccl.nvls_gb_per_s > 0) {
    for (const int ranks : {on_node(config.tp, 1), on_node(config.dp_cp(), config.tp)})
      bytes += ranks > 2 ? ranks * kNvlsRankBytes : 0;
  }
  // Other stacks' ring attention sends only to its two neighbours.
  const int ring = stack_of(config).is_own() ? config.cp : std::min(config.cp, 3);
  constexpr double kFastestPcieGbPerS = 64;
  if (hardware.gpu && hardware.links().inside(Exchange::all_to_all).gb_per_s > kFastestPcieGbPerS)
    bytes += (on_node(config.ep, config.tp) + on_node(ring, config.tp) - 2) * kPeerBytes;
  return bytes;
}

std::int64_t nccl_bytes(const Config& config, const Hardware& hardware, int groups) {
  return peer_buffer_bytes(config, hardware) + groups * hardware.communicator_bytes;
}

std::int64_t room_bytes(const Config& config, const Hardware& hardware, int groups) {
  const std::int64_t limit_bytes = config.memory_limit_bytes;
  if (!hardware.gpu) {
    if (limit_bytes > 0) return limit_bytes;
    return hardware.memory_bytes / node_size(config, hardware) -
           library_bytes(config, hardware, groups);
  }
  // The worker's own check keeps this much more free than its libraries turn out to take.
  constexpr std::int64_t kMarginBytes = 150'000'000;
  return (limit_bytes > 0 ? limit_bytes : hardware.memory_bytes) - kMarginBytes -
         library_bytes(config, hardware, groups);
}

bool fits_host(const Config& config, const Hardware& hardware, const StageMemory& memory) {
  if (memory.host_bytes == 0) return true;
  if (hardware.gpu) {
    // For the system, and for the GPU's libraries.
    constexpr std::int64_t kOtherBytes = 4'000'000'000;
    return memory.host_bytes + kOtherBytes <= hardware.host_bytes;
  }
  return memory.host_bytes + memory.arena_bytes + library_bytes(config, hardware, memory.groups) <=
         hardware.memory_bytes / node_size(config, hardware);
}

std::int64_t margin_bytes(const Config& config, const Hardware& hardware) {
  // On the CPU the limit is on the arena, which is known to the byte.
  if (!hardware.gpu) return 0;
  const std::int64_t bytes =
      config.memory_limit_bytes > 0 ? config.memory_limit_bytes : hardware.memory_bytes;
  return std::llround(stack_of(config).memory_margin * static_cast<double>(bytes));
}

Prediction with_memory_verdict(std::vector<StageMemory> stages, const SimulatedStep& time,
                               const Config& config, const Hardware& hardware) {
  Prediction prediction{.stages = std::move(stages),
                        .time = time,
                        .headroom_bytes = std::numeric_limits<std::int64_t>::max()};
  bool host_has_room = true;
  for (std::size_t stage = 0; stage < prediction.stages.size(); ++stage) {
    StageMemory& memory = prediction.stages[stage];
    const std::int64_t freed = std::clamp<std::int64_t>(
        memory.arena_bytes - room_bytes(config, hardware, memory.groups), 0, memory.cached_bytes);
    memory.arena_bytes -= freed;
    memory.cached_bytes -= freed;
    memory.kind_bytes.at(static_cast<std::size_t>(MemoryKind::buffers)) -= freed;
    prediction.headroom_bytes =
        std::min(prediction.headroom_bytes,
                 room_bytes(config, hardware, memory.groups) - memory.arena_bytes);
    host_has_room = host_has_room && fits_host(config, hardware, memory);
    prediction.host_bytes = std::max(prediction.host_bytes, memory.host_bytes);
    if (const std::int64_t bytes =
            memory.arena_bytes + library_bytes(config, hardware, memory.groups);
        bytes > prediction.device_bytes) {
      prediction.device_bytes = bytes;
      prediction.fullest = stage;
    }
  }
  prediction.fits = host_has_room && prediction.headroom_bytes >= 0;
  prediction.too_close_to_call =
      host_has_room && std::abs(prediction.headroom_bytes) < margin_bytes(config, hardware);
  return prediction;
}

Prediction predict(const Config& config, const ModelSpec& model, const Hardware& hardware,
                   std::span<const std::vector<double>> measured_ms) {
  CostModel costs(hardware, config.dtype, node_size(config, hardware));
  WindowSimulator simulator(config, hardware.contention);
  std::vector<StageMemory> stages;
  for (int stage = 0; stage < config.pp; ++stage) {
    const Program program = build_step(config, model, rank_of_stage(config, stage));
    simulator.add_stage(program, measured_ms.empty() ? costs.step_ms(program)
                                                     : costs.step_ms(program, measured_ms[stage]));
    stages.push_back(memory_of(program));
  }
  return with_memory_verdict(std::move(stages), simulator.run(), config, hardware);
}

double pipeline_ms(std::span<const double> stage_ms, int microbatches) {
  const int stages = static_cast<int>(stage_ms.size());
  ModelSpec model = load_model("tiny");
  model.layers = stages;
  model.vocab = 1;
  const Config config{.strategy = Strategy::megatron,
                      .pp = stages,
                      .ranks = stages,
                      .global_batch = microbatches,
                      .micro_batch = 1,
                      .seq = model.positions};
  Simulator simulator;
  for (int stage = 0; stage < stages; ++stage) {
    // The stage's one layer takes all the time, and twice as long backward as forward.
    const Program program = build_step(config, model, stage);
    const double forward_ms = stage_ms[stage] / (3.0 * microbatches);
    std::vector<double> times;
    for (const Instruction& instruction : program.step) {
      times.push_back(std::holds_alternative<op::Attention>(instruction.op) ? forward_ms
                      : std::holds_alternative<op::AttentionBackward>(instruction.op)
                          ? 2 * forward_ms
                          : 0);
    }
    simulator.add_stage(program, times);
  }
  return simulator.run().step_ms;
}

}  // namespace parorch
