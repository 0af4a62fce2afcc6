// One-thread kernels that tell the host how far a stream has come, also from inside a graph.
#include "worker/cuda/kernels/launch.hpp"

namespace parorch::cuda {
namespace {

__global__ void mark_kernel(volatile int* slot, int value) { *slot = value; }

__global__ void stamp_kernel(std::uint64_t* slot) {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  *slot = now;
}

}  // namespace

void launch_mark(int* slot, int value, cudaStream_t stream) {
  mark_kernel<<<1, 1, 0, stream>>>(slot, value);
}

void launch_stamp(std::uint64_t* slot, cudaStream_t stream) {
  stamp_kernel<<<1, 1, 0, stream>>>(slot);
}

}  // namespace parorch::cuda
