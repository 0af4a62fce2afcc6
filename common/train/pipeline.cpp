#include "common/train/pipeline.hpp"

#include <algorithm>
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

/// Microbatches go through a stage's chunks in rounds of at least `stages`, where there are that
/// many: a shorter round would have the first stage wait for its own output.
std::vector<Task> stage_tasks(int chunks, int stages, int microbatches, int stage) {
  const int own_chunks = chunks / stages;
  const int rounds = std::max(1, microbatches / stages);
  std::vector<Task> forward;
  std::vector<Task> backward;
  for (int round = 0; round < rounds; ++round) {
    const auto start_of = [&](std::int64_t r) {
      return static_cast<int>(r * microbatches / rounds);
    };
    for (int own = 0; own < own_chunks; ++own) {
      for (int m = start_of(round); m < start_of(round + 1); ++m) {
        forward.push_back({m, own * stages + stage, false});
        backward.push_back({m, (own_chunks - 1 - own) * stages + stage, true});
      }
    }
  }

  const int later_stages = stages - 1 - stage;
  const auto longest_round = static_cast<int>(ceil_div(microbatches, rounds));
  const std::size_t warm_up =
      own_chunks == 1 ? later_stages : 2 * later_stages + (own_chunks - 1) * longest_round;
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
    const bool local_input = task.chunk == (task.backward ? chunk_count() - 1 : 0);
    const std::int64_t arrival = local_input ? 0 : arrivals_[tag_of(task)];
    if (arrival == kPending) return false;
    const std::int64_t start = std::max(arrival, busy_until_[home]);
    const std::int64_t end = start + chunks_[task.chunk].cost * (task.backward ? 2 : 1);
    busy_until_[home] = end;
    if (home == stage_) actions_.push_back({Action::Kind::compute, task, 0, 0, start});

    const Task next{task.microbatch, task.chunk + (task.backward ? -1 : 1), task.backward};
    if (next.chunk < 0 || next.chunk == chunk_count()) return true;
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
  [[nodiscard]] int tag_of(const Task& task) const {
    return 2 * (task.microbatch * chunk_count() + task.chunk) + (task.backward ? 1 : 0);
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
  return chunks;
}

std::vector<Action> schedule_stage(const std::vector<Chunk>& chunks, int stages, int microbatches,
                                   int stage) {
  std::vector<std::vector<Task>> tasks(stages);
  for (int s = 0; s < stages; ++s) {
    tasks[s] = stage_tasks(static_cast<int>(chunks.size()), stages, microbatches, s);
  }
  Clock clock(chunks, stages, microbatches, stage);
  std::vector<std::size_t> done(stages);
  for (std::size_t left = tasks[0].size() * stages; left > 0;) {
    const std::size_t before = left;
    for (int s = 0; s < stages; ++s) {
      for (; done[s] < tasks[s].size() && clock.run(tasks[s][done[s]]); ++done[s]) --left;
    }
    if (left == before) throw std::logic_error("the pipeline schedule waits on itself");
  }
  return std::move(clock).actions();
}

}  // namespace parorch
