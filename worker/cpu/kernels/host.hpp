// What the kernels share: their operands' addresses, the threads, and their own declarations.
#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/cpu/kernels.hpp"

namespace parorch::cpu {

struct Host {
  const Address& address;
  int threads;

  /// Null for an absent tensor, and likewise the next.
  [[nodiscard]] float* floats(const Tensor& tensor) const {
    return tensor ? static_cast<float*>(address(tensor)) : nullptr;
  }
  [[nodiscard]] std::int32_t* ids(const Tensor& tensor) const {
    return tensor ? static_cast<std::int32_t*>(address(tensor)) : nullptr;
  }
  /// The elements of `tensor` that are in use.
  [[nodiscard]] std::int64_t in_use(const Tensor& tensor, const op::ExpertRows& rows,
                                    std::int64_t columns) const {
    return rows.offsets ? *ids(rows.end()) * columns : tensor.count;
  }

  /// Calls `task(i)` for each i below `tasks`, which together touch about `elements` numbers.
  template <class Task>
  void parallel(std::int64_t tasks, std::int64_t elements, Task task) const {
    if (threads == 1 || tasks == 1 || elements < kWorthWaking) {
      for (std::int64_t i = 0; i < tasks; ++i) task(i);
      return;
    }
    // The team keeps one size, since OpenMP would otherwise end and restart threads.
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (std::int64_t i = 0; i < tasks; ++i) task(i);
  }

  /// Calls `task(range)` for consecutive ranges of `length` that cover `count`.
  template <class Task>
  void in_chunks(std::int64_t count, std::int64_t length, std::int64_t elements, Task task) const {
    parallel(ceil_div(count, length), elements, [&](std::int64_t i) {
      task(Range{i * length, std::min(count, (i + 1) * length)});
    });
  }

  /// Below this many elements, waking the other threads takes longer than the work.
  static constexpr std::int64_t kWorthWaking = 1 << 16;
};

/// Part `index` of `parts` nearly equal ranges that cover `count`.
inline Range share(std::int64_t count, std::int64_t index, std::int64_t parts) {
  return {count * index / parts, count * (index + 1) / parts};
}

/// An optional operand's address, moved on.
template <class T>
T* advanced(T* data, std::int64_t elements) {
  return data == nullptr ? nullptr : data + elements;
}

/// These widen the operands, and run the fp32 operation.
void run_in_fp8(const op::Matmul& op, const Host& host);
void run_in_fp8(const op::GroupedMatmul& op, const Host& host);

void run(const op::Matmul& op, const Host& host);
void run(const op::Add& op, const Host& host);
void run(const op::CopyMatrix& op, const Host& host);
void run(const op::Zero& op, const Host& host);
void run(const op::ColumnSum& op, const Host& host);
void run(const op::Sum& op, const Host& host);
void run(const op::GeluBackward& op, const Host& host);
void run(const op::Activate& op, const Host& host);
void run(const op::ActivateBackward& op, const Host& host);
void run(const op::Quantize& op, const Host& host);
void run(const op::Norm& op, const Host& host);
void run(const op::NormBackward& op, const Host& host);
void run(const op::Rotary& op, const Host& host);
void run(const op::QueryKeyNorm& op, const Host& host);
void run(const op::QueryKeyNormBackward& op, const Host& host);
void run(const op::QueryKeySums& op, const Host& host);
void run(const op::Attention& op, const Host& host);
void run(const op::AttentionBackward& op, const Host& host);
void run(const op::Route& op, const Host& host);
void run(const op::RouteBackward& op, const Host& host);
void run(const op::SortTokens& op, const Host& host);
void run(const op::Permute& op, const Host& host);
void run(const op::Unpermute& op, const Host& host);
void run(const op::GroupedMatmul& op, const Host& host);
void run(const op::GroupedColumnSum& op, const Host& host);
void run(const op::LatentQkv& op, const Host& host);
void run(const op::AttentionMerge& op, const Host& host);
void run(const op::AttentionSinks& op, const Host& host);
void run(const op::AttentionSinksBackward& op, const Host& host);
void run(const op::Embed& op, const Host& host);
void run(const op::EmbedBackward& op, const Host& host);
void run(const op::LogitStats& op, const Host& host);
void run(const op::CrossEntropy& op, const Host& host);
void run(const op::Initialize& op, const Host& host);
void run(const op::SumSquares& op, const Host& host);
void run(const op::AdamW& op, const Host& host);
void run(const op::ScoreColumns& op, const Host& host);
void run(const op::SelectColumns& op, const Host& host);
void run(const op::ListColumns& op, const Host& host);
void run(const op::CountUpdates& op, const Host& host);
void run(const op::KeptAdamW& op, const Host& host);
void run(const op::Accumulate& op, const Host& host);

}  // namespace parorch::cpu
