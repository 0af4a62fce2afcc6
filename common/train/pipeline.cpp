#include "common/train/pipeline.hpp"

#include <algorithm>
#include <deque>
#include <limits>
#include <stdexcept>
#include <tuple>

#include "common/model/inventory.hpp"

namespace parorch {
namespace {

/// Multiply-adds a token, as a mean over the layers.
std::int64_t layer_cost(const Config& config, const ModelSpec& model) {
  const auto cost = [&](int layer) {
    const AttentionSpec& attention = model.layer(layer).attention;
    return matmul_weights(model, layer) + attention.query_width() * attention.keys_seen(config.seq);
  };
  return model.sum_over_layers(cost) / model.layers;
}

void choose_recomputed_layers(const Config& config, std::vector<Chunk>& chunks) {
  if (config.recompute != Recompute::full) return;
  // A stage's first chunks hold their activations longest.
  std::vector<int> left(config.pp,
                        config.recompute_layers.value_or(std::numeric_limits<int>::max()));
  for (std::size_t c = 0; c < chunks.size(); ++c) {
    chunks[c].recomputed_layers = std::min(chunks[c].layers, left[c % config.pp]);
    left[c % config.pp] -= chunks[c].recomputed_layers;
  }
}

/// Stage s holds s fewer forward passes than the first, and that room goes to pending weight
/// gradients. These take as much memory as a forward pass that keeps everything, which is up to 8/5
/// of one under selective recompute.
void defer_weight_gradients(const Config& config, const ModelSpec& model,
                            std::vector<Chunk>& chunks) {
  const std::int64_t per_layer =
      model.sum_over_layers([&](int layer) { return matmul_weights(model, layer); }) / model.layers;
  // No stage waits for the first chunk's backward pass.
  for (int c = 1; config.pp > 1 && c < std::ssize(chunks); ++c) {
    const int room = c % config.pp + 1;
    const int pending = config.recompute == Recompute::selective ? room * 5 / 8 : room;
    if (pending == 0) continue;
    chunks[c].deferred_cost = (chunks[c].layers - chunks[c].recomputed_layers) * per_layer;
    chunks[c].delay = pending - 1;
  }
}

std::vector<Task> with_weight_gradients(const std::vector<Chunk>& chunks,
                                        const std::vector<Task>& passes) {
  std::vector<Task> tasks;
  std::deque<std::pair<int, Task>> pending;  // With the backward pass that each is to follow.
  int backward_passes = 0;
  for (const Task& task : passes) {
    tasks.push_back(task);
    if (!task.backward()) continue;
    ++backward_passes;
    if (const Chunk& chunk = chunks[task.chunk]; chunk.deferred_cost > 0) {
      pending.emplace_back(backward_passes + chunk.delay,
                           Task{task.microbatch, task.chunk, Task::Pass::weight_gradients});
    }
    for (; !pending.empty() && pending.front().first <= backward_passes; pending.pop_front())
      tasks.push_back(pending.front().second);
  }
  for (const auto& [due, task] : pending) tasks.push_back(task);
  return tasks;
}

/// Microbatches go through a stage's chunks in rounds of at least `stages`, where there are that
/// many: a shorter round would have the first stage wait for its own output.
int rounds_of(int stages, int microbatches) { return std::max(1, microbatches / stages); }

std::vector<Task> stage_tasks(int chunks, int stages, int microbatches, int stage) {
  const int own_chunks = chunks / stages;
  const int rounds = rounds_of(stages, microbatches);
  std::vector<Task> forward;
  std::vector<Task> backward;
  for (int round = 0; round < rounds; ++round) {
    const auto start_of = [&](std::int64_t r) {
      return static_cast<int>(r * microbatches / rounds);
    };
    for (int own = 0; own < own_chunks; ++own) {
      for (int m = start_of(round); m < start_of(round + 1); ++m) {
        forward.push_back({m, own * stages + stage, Task::Pass::forward});
        backward.push_back({m, (own_chunks - 1 - own) * stages + stage, Task::Pass::backward});
      }
    }
  }

  const std::size_t warm_up = warm_up_passes(own_chunks, stages, microbatches, stage);
  std::vector<Task> tasks;
  for (std::size_t i = 0; i < forward.size() + warm_up; ++i) {
    if (i < forward.size()) tasks.push_back(forward[i]);
    if (i >= warm_up) tasks.push_back(backward[i - warm_up]);
  }
  return tasks;
}

/// Runs every stage's tasks on the ideal clock, and notes what one stage sees of that.
class Clock {
 public:
  Clock(const std::vector<Chunk>& chunks, int stages, int microbatches, int stage)
      : chunks_(chunks),
        stages_(stages),
        stage_(stage),
        arrivals_(2 * chunks.size() * microbatches, kPending),
        busy_until_(stages) {}

  /// False if the task's input is not there yet.
  bool run(const Task& task) {
    const int home = task.chunk % stages_;
    const bool weights = task.pass == Task::Pass::weight_gradients;
    const bool local_input = weights || task.chunk == (task.backward() ? chunk_count() - 1 : 0);
    const std::int64_t arrival = local_input ? 0 : arrivals_[tag_of(task)];
    if (arrival == kPending) return false;
    const std::int64_t start = std::max(arrival, busy_until_[home]);
    const std::int64_t end = start + cost_of(task);
    busy_until_[home] = end;
    if (home == stage_) actions_.push_back({Action::Kind::compute, task, 0, 0, start});

    const Task next{task.microbatch, task.chunk + (task.backward() ? -1 : 1), task.pass};
    if (weights || next.chunk < 0 || next.chunk == chunk_count()) return true;
    const int target = next.chunk % stages_;
    const int tag = tag_of(next);
    arrivals_[tag] = end;
    if (home == stage_) actions_.push_back({Action::Kind::send, task, target, tag, end});
    if (target == stage_) actions_.push_back({Action::Kind::receive, next, home, tag, end});
    return true;
  }

  std::vector<Action> actions() && {
    std::ranges::sort(actions_, {}, [](const Action& action) {
      return std::tuple(action.time, action.kind == Action::Kind::compute, action.tag);
    });
    return std::move(actions_);
  }

 private:
  static constexpr std::int64_t kPending = -1;

  [[nodiscard]] int chunk_count() const { return static_cast<int>(chunks_.size()); }
  [[nodiscard]] std::int64_t cost_of(const Task& task) const {
    const Chunk& chunk = chunks_[task.chunk];
    if (task.pass == Task::Pass::weight_gradients) return chunk.deferred_cost;
    return task.backward() ? 2 * chunk.cost - chunk.deferred_cost : chunk.cost;
  }
  [[nodiscard]] int tag_of(const Task& task) const {
    return 2 * (task.microbatch * chunk_count() + task.chunk) + (task.backward() ? 1 : 0);
  }

  const std::vector<Chunk>& chunks_;
  int stages_;
  int stage_;
  std::vector<std::int64_t> arrivals_;
  std::vector<std::int64_t> busy_until_;
  std::vector<Action> actions_;
};

}  // namespace

std::vector<Chunk> split_layers(const Config& config, const ModelSpec& model) {
  const int count = config.pp * config.virtual_stages;
  const std::int64_t per_layer = layer_cost(config, model);
  std::vector<Chunk> chunks(count);
  std::vector<std::int64_t> stage_cost(config.pp);
  const auto add = [&](int chunk, int layers, std::int64_t cost) {
    chunks[chunk].layers += layers;
    chunks[chunk].cost += cost;
    stage_cost[chunk % config.pp] += cost;
  };
  add(count - 1, 0, std::int64_t{model.vocab} * model.width);
  for (int chunk = 0; chunk < count; ++chunk) add(chunk, 1, per_layer);
  // Each further layer goes to the lightest chunk of the lightest stage. Ties go to the later
  // stage, which holds fewer microbatches' activations.
  const auto load = [&](int c) { return std::pair(stage_cost[c % config.pp], chunks[c].cost); };
  for (int layer = count; layer < model.layers; ++layer) {
    int lightest = 0;
    for (int chunk = 1; chunk < count; ++chunk) {
      if (load(chunk) <= load(lightest)) lightest = chunk;
    }
    add(lightest, 1, per_layer);
  }
  for (int c = 1; c < count; ++c) {
    chunks[c].first_layer = chunks[c - 1].first_layer + chunks[c - 1].layers;
  }
  choose_recomputed_layers(config, chunks);
  if (config.pipeline_schedule == PipelineSchedule::zero_bubble)
    defer_weight_gradients(config, model, chunks);
  return chunks;
}

int warm_up_passes(int own_chunks, int stages, int microbatches, int stage) {
  const int later_stages = stages - 1 - stage;
  const auto longest_round =
      static_cast<int>(ceil_div(microbatches, rounds_of(stages, microbatches)));
  return own_chunks == 1 ? later_stages : 2 * later_stages + (own_chunks - 1) * longest_round;
}

std::vector<Action> schedule_stage(const std::vector<Chunk>& chunks, int stages, int microbatches,
                                   int stage) {
  std::vector<std::vector<Task>> tasks(stages);
  std::size_t left = 0;
  for (int s = 0; s < stages; ++s) {
    tasks[s] = with_weight_gradients(
        chunks, stage_tasks(static_cast<int>(chunks.size()), stages, microbatches, s));
    left += tasks[s].size();
  }
  Clock clock(chunks, stages, microbatches, stage);
  std::vector<std::size_t> done(stages);
  while (left > 0) {
    const std::size_t before = left;
    for (int s = 0; s < stages; ++s) {
      for (; done[s] < tasks[s].size() && clock.run(tasks[s][done[s]]); ++done[s]) --left;
    }
    if (left == before) throw std::logic_error("the pipeline schedule waits on itself");
  }
  return std::move(clock).actions();
}

}  // namespace parorch
