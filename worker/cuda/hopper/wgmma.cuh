// A warpgroup's asynchronous matmuls.
#pragma once

#include "worker/cuda/hopper/instructions.cuh"
#include "worker/cuda/kernels/grouped.cuh"

namespace parorch::cuda::hopper {

/// How the tensor cores find an operand: 64 × 64 boxes of bf16 end to end, in the copy engine's
/// 128-byte swizzle. Eight rows are 1,024 bytes apart, and boxes 8,192.
struct Operand {
  unsigned low;  ///< The descriptor's half that has the address.

  /// So many times 16 bytes further on.
  __device__ Operand operator+(unsigned runs) const { return {low + runs}; }
  __device__ std::uint64_t descriptor() const {
    std::uint64_t both = 0;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "n"((1U << 30) | (1024 / 16)));
    return both;
  }
};

__device__ inline Operand operand_at(unsigned address) {
  return {(8192 / 16 << 16) | ((address & 0x3ffffU) / 16)};
}

/// A warpgroup's sums of 64 rows. Thread t has, at 4j to 4j + 3, the columns 8j + 2(t % 4) and the
/// next, of row 16(t / 32) + t % 32 / 4 and of the row 8 below.
template <int Columns>
using Accumulators = float[Columns / 2];

#define PARORCH_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define PARORCH_16(i) PARORCH_4(i), PARORCH_4((i) + 4), PARORCH_4((i) + 8), PARORCH_4((i) + 12)
#define PARORCH_32(i) PARORCH_16(i), PARORCH_16((i) + 16)
#define PARORCH_64(i) PARORCH_32(i), PARORCH_32((i) + 32)
#define PARORCH_TO_31                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PARORCH_TO_63                                                                \
  PARORCH_TO_31                                                                      \
  ", "                                                                               \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PARORCH_TO_127                                                                         \
  PARORCH_TO_63                                                                                \
  ", "                                                                                         \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "           \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "           \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, "     \
  "%111, "                                                                                     \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, " \
  "%127"
#define PARORCH_WGMMA(flag, form, sums, operands)                                              \
  "{ .reg .pred p;\nsetp.ne.b32 p, " flag ", 0;\nwgmma.mma_async.sync.aligned." form " {" sums \
  "}, " operands "; }"
#define PARORCH_IN_SHARED                                                            \
  "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{accumulate}), "n"(int{AcrossA}), \
      "n"(int{AcrossB})

/// Starts d = a[64, 16] · b[16, columns], plus d if `accumulate`; in fp8 the depth is 32. An
/// operand is `Across` if its boxes' rows run across k and not along it.
template <bool AcrossA, bool AcrossB, Inputs Types = Inputs::plain, int N>
__device__ void start_matmul(float (&d)[N], Operand a, Operand b, bool accumulate) {
  if constexpr (Types == Inputs::e4m3) {
    asm volatile(
        PARORCH_WGMMA("%130", "m64n256k32.f32.e4m3.e4m3", PARORCH_TO_127, "%128, %129, p, 1, 1")
        : PARORCH_64(0), PARORCH_64(64)
        : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{accumulate}));
  } else if constexpr (Types == Inputs::e5m2_by_e4m3) {
    asm volatile(
        PARORCH_WGMMA("%130", "m64n256k32.f32.e5m2.e4m3", PARORCH_TO_127, "%128, %129, p, 1, 1")
        : PARORCH_64(0), PARORCH_64(64)
        : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{accumulate}));
  } else if constexpr (N == 128) {
    asm volatile(PARORCH_WGMMA("%130", "m64n256k16.f32.bf16.bf16", PARORCH_TO_127,
                               "%128, %129, p, 1, 1, %131, %132")
                 : PARORCH_64(0), PARORCH_64(64)
                 : PARORCH_IN_SHARED);
  } else if constexpr (N == 64) {
    asm volatile(PARORCH_WGMMA("%66", "m64n128k16.f32.bf16.bf16", PARORCH_TO_63,
                               "%64, %65, p, 1, 1, %67, %68")
                 : PARORCH_64(0)
                 : PARORCH_IN_SHARED);
  } else {
    asm volatile(PARORCH_WGMMA("%34", "m64n64k16.f32.bf16.bf16", PARORCH_TO_31,
                               "%32, %33, p, 1, 1, %35, %36")
                 : PARORCH_32(0)
                 : PARORCH_IN_SHARED);
  }
}

/// Starts d += a[64, 16] · b, where `b` is Across and `a` is in registers: 8 neighbours among a
/// thread's Accumulators, in pairs of bf16.
template <int N>
__device__ void start_matmul(float (&d)[N], const unsigned* a, Operand b) {
  if constexpr (N == 64) {
    asm volatile(PARORCH_WGMMA("1", "m64n128k16.f32.bf16.bf16", PARORCH_TO_63,
                               "{%64, %65, %66, %67}, %68, p, 1, 1, 1")
                 : PARORCH_64(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));
  } else {
    asm volatile(PARORCH_WGMMA("1", "m64n64k16.f32.bf16.bf16", PARORCH_TO_31,
                               "{%32, %33, %34, %35}, %36, p, 1, 1, 1")
                 : PARORCH_32(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));
  }
}

#undef PARORCH_4
#undef PARORCH_16
#undef PARORCH_32
#undef PARORCH_64
#undef PARORCH_TO_31
#undef PARORCH_TO_63
#undef PARORCH_TO_127
#undef PARORCH_WGMMA
#undef PARORCH_IN_SHARED

/// Keeps the compiler from moving any use of the registers across this point.
template <int N>
__device__ void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N>
__device__ void pin(unsigned (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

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
