#include "worker/host/adamw.hpp"

namespace parorch {
namespace {

/// Elements between prefetches: a cache line of the 16-bit arrays.
constexpr std::int64_t kLine = 32;
/// The processor's own prefetcher starts anew on every page, and this bridges that.
constexpr std::int64_t kAhead = 512;

template <class T>
[[gnu::always_inline]] inline void prefetch(const T* now) {
  for (std::size_t at = 0; at < kLine; at += 64 / sizeof(T))
    __builtin_prefetch(now + kAhead + at, 0, 2);
}

/// Elements from `first` on that share their decay and, with `ByColumn`, their row.
template <class Weight, class Grad, bool ByColumn>
struct Run {
  const Grad* grad;
  Weight* weight;
  std::int16_t* remainder;
  float *mean, *square;
  const float* corrections;
  op::Schedule schedule;
  float scale, decay;

  // This has split_float and join_float without branches. std::bit_cast takes an address, for which
  // GCC would halve the vectors.
  [[gnu::always_inline]] void update(std::int64_t begin, std::int64_t count) const {
#pragma omp simd
    for (std::int64_t j = 0; j < count; ++j) {
      const std::int64_t i = begin + j;
      float g = 0;
      if constexpr (sizeof(Grad) == 2) {
        g = __builtin_bit_cast(float, std::uint32_t{grad[i]} << 16U);
      } else {
        g = grad[i];
      }
      const float of_mean = ByColumn ? corrections[2 * i] : schedule.mean_correction;
      const float of_square = ByColumn ? corrections[2 * i + 1] : schedule.square_correction;
      if constexpr (sizeof(Weight) == 2) {
        const auto master =
            __builtin_bit_cast(float, (std::uint32_t{weight[i]} << 16U) + remainder[i]);
        const float next = op::adamw_step(master, scale * g, mean[i], square[i], schedule.lr,
                                          of_mean, of_square, decay);
        const std::uint32_t bits =
            std::isnan(next) ? 0x7fc00000U : __builtin_bit_cast(std::uint32_t, next);
        weight[i] = static_cast<std::uint16_t>((bits + 0x8000U) >> 16U);
        remainder[i] = static_cast<std::int16_t>(bits);
      } else {
        weight[i] = op::adamw_step(weight[i], scale * g, mean[i], square[i], schedule.lr, of_mean,
                                   of_square, decay);
      }
    }
  }

  [[gnu::always_inline]] void update_all(std::int64_t count) const {
    std::int64_t i = 0;
    for (; i + kLine <= count; i += kLine) {
      prefetch(grad + i), prefetch(weight + i), prefetch(mean + i), prefetch(square + i);
      if constexpr (sizeof(Weight) == 2) prefetch(remainder + i);
      update(i, kLine);
    }
    update(i, count - i);
  }
};

template <class Weight, class Grad, bool ByColumn>
[[gnu::always_inline]] inline void update_runs(const HostUpdate& u, Range elements) {
  for (std::int64_t i = elements.begin; i < elements.end;) {
    std::int64_t end = elements.end;
    for (const std::int64_t edge : {u.decayed.begin, u.decayed.end}) {
      if (edge > i) end = std::min(end, edge);
    }
    const std::int64_t column = ByColumn ? (u.strip.first + i) % u.strip.width : 0;
    if (ByColumn) end = std::min(end, i + u.strip.width - column);
    const Run<Weight, Grad, ByColumn> run{
        static_cast<const Grad*>(u.grad) + i,
        static_cast<Weight*>(u.masters.weight) + i,
        sizeof(Weight) == 2 ? u.masters.remainder + i : nullptr,
        u.mean + i,
        u.square + i,
        u.corrections + 2 * column,
        u.schedule,
        u.scale,
        u.decayed.contains(i) ? u.schedule.lr * u.weight_decay : 0};
    run.update_all(end - i);
    i = end;
  }
}

template <class Weight, class Grad>
[[gnu::always_inline]] inline void update_typed(const HostUpdate& u, Range elements) {
  if (u.corrections != nullptr) return update_runs<Weight, Grad, true>(u, elements);
  update_runs<Weight, Grad, false>(u, elements);
}

[[gnu::always_inline]] inline void update_any(const HostUpdate& u, Range elements) {
  if (u.masters.remainder == nullptr) return update_typed<float, float>(u, elements);
  if (u.grad_type == DType::fp32) return update_typed<std::uint16_t, float>(u, elements);
  update_typed<std::uint16_t, std::uint16_t>(u, elements);
}

void update_plain(const HostUpdate& update, Range elements) { update_any(update, elements); }

#ifdef __x86_64__
[[gnu::target("avx2")]] void update_avx2(const HostUpdate& update, Range elements) {
  update_any(update, elements);
}

[[gnu::target("avx512f,avx512bw,avx512vl")]] void update_avx512(const HostUpdate& update,
                                                                Range elements) {
  update_any(update, elements);
}
#endif

}  // namespace

std::vector<AdamKernel> adam_kernels() {
  std::vector<AdamKernel> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    kernels.push_back({"avx512", update_avx512});
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", update_avx2});
#endif
  kernels.push_back({"plain", update_plain});
  return kernels;
}

}  // namespace parorch
