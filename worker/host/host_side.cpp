#include "worker/host/host_side.hpp"

#include <nlohmann/json.hpp>

#include "common/base/cpus.hpp"

namespace parorch {
namespace {

/// In elements: about a tenth of a millisecond, which is how unevenly the threads may end.
constexpr std::int64_t kChunk = 1 << 15;
/// Detached jobs are named after their buffer, and the others share this.
constexpr int kAttached = -1;

}  // namespace

HostSide::HostSide(const MemoryPlan& plan, int threads, std::function<void()> tick)
    : plan_(plan),
      arena_(plan.host_bytes),
      team_(cpus_named_by(kOptimizerCpusVariable), threads, std::move(tick)) {
  // The team takes the pages, which is faster, and puts them near its cores.
  constexpr std::int64_t kPageBytes = 4096;
  constexpr std::int64_t kHugePageBytes = 2 << 20;
  constexpr std::int64_t kPieceBytes = 128 * kHugePageBytes;
  for (std::int64_t taken = 0; taken < plan.host_bytes; taken += kPieceBytes) {
    arena_.require_rest(taken);
    const auto touch = [piece = data() + taken](Range bytes) {
      for (std::int64_t at = bytes.begin; at < bytes.end; at += kPageBytes) piece[at] = {};
    };
    finish({touch, std::min(kPieceBytes, plan.host_bytes - taken), kHugePageBytes});
  }
}

void HostSide::perform(const Op& operation) {
  std::visit(
      [&]<class Body>(const Body& body) {
        if constexpr (op::OnHost<Body>) run(body);
      },
      operation);
}

void HostSide::report(Json& figures) const {
  const double gb_per_s = team_.gb_per_s();
  figures["offload"] = {{"host_gb", static_cast<double>(plan_.host_bytes) / 1e9},
                        {"pinned_gb", static_cast<double>(plan_.pinned_bytes) / 1e9},
                        {"threads", team_.size()},
                        {"instructions", kernel_.instructions},
                        {"adamw_gb_per_s", gb_per_s > 0 ? Json(gb_per_s) : Json()}};
}

Masters HostSide::masters(const Tensor& weight, const Tensor& remainder) const {
  return {address(weight), address<std::int16_t>(remainder)};
}

void HostSide::finish(Team::Job job) {
  job.name = kAttached;
  team_.start(std::move(job));
  team_.wait(kAttached);
}

void HostSide::run(const op::HostInitialize& op) {
  const op::Initialize& values = op.values;
  const auto draw = [values, target = masters(values.weight, values.remainder)](Range chunk) {
    for (std::int64_t i = chunk.begin; i < chunk.end;) {
      const std::int64_t end = std::min(chunk.end, i + values.placement.run_from(i));
      for (std::int64_t index = values.placement.whole_index(i); i < end; ++i, ++index)
        target.set(i, values.mean + values.deviation * random_normal(values.key, index));
    }
  };
  finish({draw, values.weight.count, kChunk});
}

void HostSide::run(const op::HostAdamW& op) {
  const HostUpdate update{
      .grad = address(op.grad),
      .grad_type = op.grad.type,
      .masters = masters(op.weight, op.remainder),
      .mean = address<float>(op.mean),
      .square = address<float>(op.square),
      .corrections = address<float>(op.corrections),
      .strip = {op.corrections.count / 2, op.first_column, op.grad.count},
      .schedule = *address<op::Schedule>(op.schedule),
      .decayed = op.decayed,
      .weight_decay = op.weight_decay,
      .scale = op.scale * op::clip_factor(address<float>(op.total_squares), op.clip)};
  Team::Job job{[update, run = kernel_.run](Range chunk) { run(update, chunk); }, op.grad.count,
                kChunk, op.weight.buffer, op.traffic_bytes()};
  op.detached ? team_.start(std::move(job)) : finish(std::move(job));
}

void HostSide::run(const op::AwaitHost& op) { team_.wait(op.weight.buffer); }

void HostSide::run(const op::MoveKept& op) {
  const Masters dense = masters(op.weight, op.remainder);
  float* mean = address<float>(op.mean);
  float* square = address<float>(op.square);
  const auto* columns = address<std::int32_t>(op.columns);
  const std::int64_t slots = op.columns.count;
  const std::int64_t plane = op.state.count / 3;
  const auto move = [&](Range rows) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      float* kept = address<float>(op.state) + row * slots;
      for (std::int64_t slot = 0; slot < slots; ++slot) {
        const std::int64_t i = op.strip.index(row, columns[slot] - 1);
        if (i < 0) continue;
        if (op.back) {
          dense.set(i, kept[slot]);
          mean[i] = kept[plane + slot];
          square[i] = kept[2 * plane + slot];
        } else {
          kept[slot] = dense.get(i);
          kept[plane + slot] = mean[i];
          kept[2 * plane + slot] = square[i];
        }
      }
    }
  };
  finish({move, op.strip.rows(), ceil_div(kChunk, op.strip.width)});
}

}  // namespace parorch
