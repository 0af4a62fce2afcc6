// Hopper's barriers and copy engine, each instruction behind a name.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <stdexcept>

#include "worker/cuda/kernels/device.cuh"
#include "worker/cuda/runtime/driver.hpp"

namespace parorch::cuda::hopper {

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// A barrier in shared memory. It opens, and starts over, when all its arrivals and all the bytes
/// that it expects have come.
struct Barrier {
  std::uint64_t state;

  __device__ void init(unsigned arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(unsigned bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  /// At this barrier's twin in another block of the cluster.
  __device__ void arrive_in(unsigned block) {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }
  /// Writes to the twin of `slot`, as bytes that this barrier's twin expects. That needs no fence,
  /// which would wait for the multiprocessor's stores to global memory.
  __device__ void send_to(unsigned block, int* slot, int value) {
    asm volatile(
        "{ .reg .b32 twin, place;\n"
        "mapa.shared::cluster.u32 twin, %0, %2;\n"
        "mapa.shared::cluster.u32 place, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %3, [twin]; }" ::
            "r"(shared_address(this)),
        "r"(shared_address(slot)), "r"(block), "r"(value)
        : "memory");
  }
  /// Until it has opened for the `turn`-th time, counted from 0. Turn -1 does not wait.
  __device__ void wait(int turn) {
    for (unsigned open = 0; open == 0;) {
      asm volatile(
          "{ .reg .pred p;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(open)
          : "r"(shared_address(this)), "r"(turn & 1)
          : "memory");
    }
  }
};

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// Each of the block's first few warpgroups has a barrier of its own.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  sync_cluster();
}

/// Has the copy engine bring the map's box at (column, row) to shared memory.
__device__ inline void copy_box(void* target, const CUtensorMap& map, int2 at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(&done))
      : "memory");
}

/// The same, to the same place and barrier in both blocks of the cluster.
__device__ inline void copy_box_to_both(void* target, const CUtensorMap& map, int2 at,
                                        Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(&done)), "h"(std::uint16_t{3})
      : "memory");
}

__device__ inline void copy_bytes(void* target, const void* source, unsigned bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

__device__ inline void prefetch_to_l2(const void* source, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

inline constexpr int kBox = 64;
inline constexpr int kWarpgroup = 128;
using Box = Bf16[kBox * kBox];
/// The swizzle works on address bits, so boxes start on such a boundary.
inline constexpr unsigned kBoxAlignment = 1024;

/// The block's dynamic shared memory, which has kBoxAlignment bytes to spare.
template <class Shared>
__device__ Shared& block_shared() {
  extern __shared__ char block_memory[];
  return *reinterpret_cast<Shared*>(block_memory + (-shared_address(block_memory) % kBoxAlignment));
}

/// Walks a ring of stages.
template <int Stages>
struct Ring {
  int stage = 0;
  int lap = 0;

  __device__ void advance() {
    if (++stage < Stages) return;
    stage = 0;
    ++lap;
  }
};

inline bool is_hopper() { return device_attribute(cudaDevAttrComputeCapabilityMajor) == 9; }

/// A row-major matrix, to be copied in boxes.
inline CUtensorMap map_of(void* matrix, int64_t rows, int64_t columns) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint64_t size[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes[] = {sizeof(Bf16) * columns};
  const cuuint32_t box[] = {kBox, kBox};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix, size, row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("the driver refused to describe a matrix to the copy engine");
  }
  return map;
}

}  // namespace parorch::cuda::hopper
