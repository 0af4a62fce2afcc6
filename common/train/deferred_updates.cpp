#include "common/train/deferred_updates.hpp"

#include <algorithm>
#include <utility>

#include "common/train/bucket.hpp"

namespace parorch {

bool defers_updates(const Config& config) {
  return config.clip > 0 && config.overlap && config.offload == Offload::none && config.pp == 1 &&
         zero_stage(config) == 0;
}

op::AdamW part_of(op::AdamW update, Range elements) {
  for (Tensor* tensor :
       {&update.grad, &update.weight, &update.remainder, &update.mean, &update.square})
    *tensor = cut_out(*tensor, elements);
  update.decayed = update.decayed.within(elements);
  update.counted = update.counted.within(elements);
  return update;
}

DeferredUpdates::DeferredUpdates(Builder& builder)
    : builder_(builder),
      schedule_(
          builder.persistent(MemoryKind::buffers, DType::fp32, builder.program().schedule.count)) {}

void DeferredUpdates::add(int bucket, op::AdamW update) {
  update.schedule = schedule_;
  left_.emplace_back(bucket, update);
  builder_.program().settle.push_back({update});
}

void DeferredUpdates::emit_first() {
  const Label label = std::exchange(builder_.label, {Phase::update});
  builder_.emit(left_.front().second);
  builder_.label = label;
  left_.pop_front();
}

void DeferredUpdates::complete(int bucket) {
  while (std::ranges::any_of(left_, [&](const auto& each) { return each.first == bucket; }))
    emit_first();
}

std::optional<op::AdamW> DeferredUpdates::take_beside(const op::Matmul& matmul) {
  // Multiply-adds in bf16 for each update. On an H100 the most take half of the memory's bandwidth.
  // With few tokens, the forward pass is too short for that to finish, and the fewest take all.
  const std::int64_t pace = std::clamp<std::int64_t>(matmul.m / 3, 2500, 5500);
  constexpr std::int64_t kAlignment = 1024;
  const std::int64_t work = matmul.m * matmul.n * matmul.k / (is_fp8(matmul.a.type) ? 2 : 1);
  const std::int64_t most = round_up(ceil_div(work, pace), kAlignment);
  // A bucket's last few elements are not worth a matmul's turn.
  while (!left_.empty() && left_.front().second.grad.count < most / 8) emit_first();
  if (left_.empty()) return std::nullopt;
  const op::AdamW whole = left_.front().second;
  if (whole.grad.count <= most) {
    left_.pop_front();
    return whole;
  }
  left_.front().second = part_of(whole, {most, whole.grad.count});
  return part_of(whole, {0, most});
}

void DeferredUpdates::finish() {
  builder_.emit(op::CopyMatrix{builder_.program().schedule, schedule_, 1, schedule_.count});
  builder_.program().settle.push_back({op::Zero{schedule_}});
}

}  // namespace parorch
