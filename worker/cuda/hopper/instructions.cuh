// The sm_90a instructions that the matmuls need, each behind a name.
#pragma once

#include <cuda.h>

#include <cstdint>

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

__device__ inline void prefetch_to_l2(const void* source, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

/// How the tensor cores find an operand: 64 × 64 boxes of bf16 end to end, in the copy engine's
/// 128-byte swizzle. Eight rows are 1,024 bytes apart, and boxes 8,192.
__device__ inline std::uint64_t operand_at(unsigned address) {
  constexpr std::uint64_t kLayout = (std::uint64_t{1} << 62) | (std::uint64_t{1024 / 16} << 32) |
                                    (std::uint64_t{8192 / 16} << 16);
  return kLayout | ((address & 0x3ffffU) / 16);
}

/// A warpgroup's 64 × 256 sums. Thread t has, at 4j to 4j + 3, the columns 8j + 2(t % 4) and the
/// next, of row 16(t / 32) + t % 32 / 4 and of the row 8 below.
using Accumulators = float[128];

#define PARORCH_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define PARORCH_16(i) PARORCH_4(i), PARORCH_4((i) + 4), PARORCH_4((i) + 8), PARORCH_4((i) + 12)
#define PARORCH_64(i) \
  PARORCH_16(i), PARORCH_16((i) + 16), PARORCH_16((i) + 32), PARORCH_16((i) + 48)

/// Starts d = a[64, 16] · b[16, 256], plus d if `accumulate`. An operand is `Across` if its boxes'
/// rows run across k and not along it.
template <bool AcrossA, bool AcrossB>
__device__ void start_matmul(Accumulators& d, std::uint64_t a, std::uint64_t b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p;\n"
      "setp.ne.b32 p, %130, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, "
      "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "
      "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127 "
      "}, %128, %129, p, 1, 1, %131, %132; }"
      : PARORCH_64(0), PARORCH_64(64)
      : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{AcrossA}), "n"(int{AcrossB}));
}

/// Keeps the compiler from touching the sums before this point.
__device__ inline void pin(Accumulators& d) {
  asm volatile("" : PARORCH_64(0), PARORCH_64(64)::"memory");
}

#undef PARORCH_4
#undef PARORCH_16
#undef PARORCH_64

__device__ inline void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_matmuls() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Until at most `Pending` committed groups are unfinished.
template <int Pending>
__device__ void wait_for_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace parorch::cuda::hopper
