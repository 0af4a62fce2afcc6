// The 1F1B pipeline, plain and interleaved. The model is cut into pp × virtual_stages chunks, and
// chunk c lives on stage c % pp. The zero-bubble schedule (ZB-H1) has the same order, but a later
// stage puts its weight gradients off, so that its input gradients reach the earlier ones sooner.
#pragma once

#include <cstdint>
#include <vector>

#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

struct Chunk {
  int first_layer = 0;
  int layers = 0;
  std::int64_t cost = 0;      ///< Multiply-adds a token, the last chunk's head included.
  int recomputed_layers = 0;  ///< So many of its first layers are recomputed in full.
  /// Of the weight gradients that are a task of their own: those of its other layers, or none.
  std::int64_t deferred_cost = 0;
  int delay = 0;  ///< That task comes after so many more of the stage's backward passes.
};

/// Shares the layers out so that the stages cost about the same.
std::vector<Chunk> split_layers(const Config& config, const ModelSpec& model);

/// One pass of one microbatch through one chunk.
struct Task {
  enum class Pass : std::uint8_t { forward, backward, weight_gradients };
  int microbatch = 0;
  int chunk = 0;
  Pass pass = Pass::forward;

  [[nodiscard]] bool backward() const { return pass != Pass::forward; }
};

/// `send` passes on the output of `task`; `receive` takes in its input.
struct Action {
  enum class Kind : std::uint8_t { compute, send, receive };
  Kind kind = Kind::compute;
  Task task;
  int peer = 0;
  int tag = 0;
  std::int64_t time = 0;  ///< On the ideal clock, where backward costs twice the forward.
};

/// The forward passes of chunks that a stage runs before it alternates with backward passes.
int warm_up_passes(int own_chunks, int stages, int microbatches, int stage);

/// A stage's actions. All stages are laid on one ideal clock, and a message takes the same place
/// in its sender's and its receiver's list. The lists are thus parts of one total order, and
/// cannot deadlock even if every send waits for its receive.
std::vector<Action> schedule_stage(const std::vector<Chunk>& chunks, int stages, int microbatches,
                                   int stage);

}  // namespace parorch
