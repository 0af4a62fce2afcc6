// One layout's memory and time, from the programs that its ranks would run.
#pragma once

#include "common/analysis/cost.hpp"
#include "common/analysis/simulator.hpp"
#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

/// What a stage's ranks allocate.
struct StageMemory {
  std::int64_t arena_bytes = 0;
  std::array<std::int64_t, kMemoryKinds> kind_bytes{};
  int groups = 0;
  std::int64_t host_bytes = 0;
  std::int64_t cached_bytes = 0;  ///< Of the buffers: what an allocator frees before it gives up.
};

struct Prediction {
  std::vector<StageMemory> stages;
  SimulatedStep time;
  std::size_t fullest = 0;          ///< The stage that takes most,
  std::int64_t device_bytes = 0;    ///< and that, with its libraries.
  std::int64_t host_bytes = 0;      ///< The most that a rank offloads.
  std::int64_t headroom_bytes = 0;  ///< That the tightest stage leaves free; below 0 if it lacks.
  double time_spread = 0;  ///< Of the time's logarithm, where measurements have corrected it.
  bool fits = false;
  bool too_close_to_call = false;  ///< Either way, the headroom is within the stack's error.

  [[nodiscard]] bool fits_safely() const { return fits && !too_close_to_call; }
};

/// The first rank of a pipeline stage, which stands for the stage.
inline int rank_of_stage(const Config& config, int stage) {
  return stage * (config.ranks / config.pp);
}

int group_count(const Program& program);

StageMemory memory_of(const Program& program);

/// Of the stage with the largest arena.
StageMemory fullest_memory(const Config& config, const ModelSpec& model);

/// How many neighbouring ranks have a node in common.
int node_size(const Config& config, const Hardware& hardware);

/// NCCL's buffers for NVLS and for sends to peers, which depend on the layout alone.
std::int64_t peer_buffer_bytes(const Config& config, const Hardware& hardware);

/// Those, and the communicators of a rank of so many groups.
std::int64_t nccl_bytes(const Config& config, const Hardware& hardware, int groups);

/// The largest arena that fits, on a rank of so many groups.
std::int64_t room_bytes(const Config& config, const Hardware& hardware, int groups);

/// Whether the ranks of a node find room on its host for what each offloads.
bool fits_host(const Config& config, const Hardware& hardware, const StageMemory& memory);

/// With less headroom than this, a fit is in doubt.
std::int64_t margin_bytes(const Config& config, const Hardware& hardware);

/// Holds the stages' memory against the hardware's.
Prediction with_memory_verdict(std::vector<StageMemory> stages, const SimulatedStep& time,
                               const Config& config, const Hardware& hardware);

/// In parorch's own engine. The config must be a legal layout. `measured_ms`, unless it is empty,
/// has each stage's times by instruction, which then replace the profile's for all but
/// communication. Under ZenFlow the time is the mean over a window without a selection.
Prediction predict(const Config& config, const ModelSpec& model, const Hardware& hardware,
                   std::span<const std::vector<double>> measured_ms = {});

/// How long 1F1B takes over stages that each spend `stage_ms` on `microbatches` forward and
/// backward passes. An interleaved pipeline's bubble is that of as many microbatches as it has
/// passes.
double pipeline_ms(std::span<const double> stage_ms, int microbatches);

}  // namespace parorch
