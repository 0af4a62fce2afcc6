#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "worker/standin/device.hpp"

namespace parorch::standin {
namespace {

constexpr int kBlocks = 24;  // NCCL takes 16 to 32 channels over NVLink.
constexpr int kThreads = 1024;
constexpr int kLoadsInFlight = 4;
constexpr std::size_t kWritesPerLaunch = 64;

struct Launch {
  Write writes[kWritesPerLaunch];
  int count = 0;
  std::uint64_t ns = 0;
};

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
};

__device__ std::uint64_t now_ns() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
  return time;
}

/// Sets each of `count` packs to `change` of the source's elements, or of their indices if there
/// is no source.
template <class T, int N, class Change>
__device__ void map_packs(const T* source, T* target, std::size_t count, int copies,
                          Change change) {
  constexpr std::size_t kStride = kBlocks * kThreads;
  const auto* from = reinterpret_cast<const Pack<T, N>*>(source);
  auto* to = reinterpret_cast<Pack<T, N>*>(target);
  for (std::size_t first = blockIdx.x * kThreads + threadIdx.x; first < count;
       first += kLoadsInFlight * kStride) {
    Pack<T, N> packs[kLoadsInFlight] = {};
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (from != nullptr && first + k * kStride < count) packs[k] = from[first + k * kStride];
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const std::size_t at = first + k * kStride;
      if (at >= count) break;
#pragma unroll
      for (int e = 0; e < N; ++e) packs[k].values[e] = change(packs[k].values[e], at * N + e);
      for (int copy = 0; copy < copies; ++copy) to[copy * count + at] = packs[k];
    }
  }
}

/// Sixteen bytes at a time, as far as the addresses allow.
template <class T, class Change>
__device__ void map(const Write& write, Change change) {
  constexpr int kWide = 16 / sizeof(T);
  const auto* from = static_cast<const T*>(write.from);
  auto* to = static_cast<T*>(write.to);
  const std::size_t count = write.bytes / sizeof(T);
  const std::size_t addresses = reinterpret_cast<std::size_t>(from) |
                                reinterpret_cast<std::size_t>(to) |
                                (write.copies > 1 ? write.bytes : 0);
  const std::size_t done = addresses % 16 == 0 ? count / kWide * kWide : 0;
  map_packs<T, kWide>(from, to, done / kWide, write.copies, change);
  map_packs<T, 1>(from == nullptr ? from : from + done, to + done, count - done, write.copies,
                  change);
}

__device__ void copy(const Write& write) {
  const auto same = [](auto value, std::size_t) { return value; };
  const std::size_t addresses = reinterpret_cast<std::size_t>(write.from) |
                                reinterpret_cast<std::size_t>(write.to) | write.bytes;
  if (addresses % 4 == 0) return map<std::uint32_t>(write, same);
  if (addresses % 2 == 0) return map<std::uint16_t>(write, same);
  map<std::uint8_t>(write, same);
}

__device__ std::uint32_t scrambled(std::size_t index) {
  const std::uint32_t bits = static_cast<std::uint32_t>(index) * 0x9E3779B1U;
  return (bits ^ (bits >> 15U)) * 0x85EBCA6BU;
}

/// `Wide` is the type that it computes in.
template <class T, class Wide>
__device__ void compute(const Write& write) {
  if (write.kind == Write::Kind::random) {
    // Small enough to pass for a gradient in fp16.
    return map<T>(write, [](T, std::size_t index) {
      return T(Wide(static_cast<std::int32_t>(scrambled(index)) * (0.02F / 0x1p31F)));
    });
  }
  auto number = static_cast<Wide>(write.number);
  if (write.kind == Write::Kind::power) {
    return map<T>(write, [exponent = static_cast<int>(write.number)](T value, std::size_t) {
      Wide product = 1;
#pragma unroll 1
      for (int i = 0; i < exponent; ++i) product *= Wide(value);
      return T(product);
    });
  }
  if (write.device_factor != nullptr) number *= Wide(*static_cast<const T*>(write.device_factor));
  map<T>(write, [number](T value, std::size_t) { return T(Wide(value) * number); });
}

__device__ void perform(const Write& write) {
  if (write.kind == Write::Kind::copy || write.kind == Write::Kind::zero) return copy(write);
  switch (write.type) {
    case Type::i8:
    case Type::u8:
      return compute<std::uint8_t, std::uint32_t>(write);
    case Type::i32:
    case Type::u32:
      return compute<std::uint32_t, std::uint32_t>(write);
    case Type::i64:
    case Type::u64:
      return compute<std::uint64_t, std::uint64_t>(write);
    case Type::f16:
      return compute<__half, float>(write);
    case Type::bf16:
      return compute<__nv_bfloat16, float>(write);
    case Type::f32:
      return compute<float, float>(write);
    case Type::f64:
      return compute<double, double>(write);
    case Type::e4m3:
    case Type::e5m2:
      if (write.kind != Write::Kind::random) return copy(write);
      // Without the exponent's top bits, a value is finite in both.
      return map<std::uint8_t>(write, [](std::uint8_t, std::size_t index) {
        return static_cast<std::uint8_t>((scrambled(index) >> 24U) & 0x9FU);
      });
  }
}

// Profilers know communication by this prefix.
__global__ void __launch_bounds__(kThreads)
    ncclDevKernel_StandIn(const __grid_constant__ Launch launch) {
  const std::uint64_t end_ns = now_ns() + launch.ns;
  for (int i = 0; i < launch.count; ++i) perform(launch.writes[i]);
  if (threadIdx.x == 0) {
    while (now_ns() < end_ns) __nanosleep(200);
  }
  __syncthreads();
}

}  // namespace

cudaError_t launch(const Answer& answer, cudaStream_t stream) {
  if (answer.writes.empty() && answer.ms == 0) return cudaSuccess;
  const std::size_t launches =
      std::max<std::size_t>(1, (answer.writes.size() + kWritesPerLaunch - 1) / kWritesPerLaunch);
  for (std::size_t number = 0; number < launches; ++number) {
    Launch part{.ns = static_cast<std::uint64_t>(answer.ms * 1e6 / static_cast<double>(launches))};
    for (std::size_t i = number; i < answer.writes.size(); i += launches)
      part.writes[part.count++] = answer.writes[i];
    ncclDevKernel_StandIn<<<kBlocks, kThreads, 0, stream>>>(part);
  }
  return cudaGetLastError();
}

}  // namespace parorch::standin
