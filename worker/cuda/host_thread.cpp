#include "worker/cuda/host_thread.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <stdexcept>
#include <utility>

namespace parorch::cuda {

HostThread::HostThread()
    : flag_(allocate_pinned(sizeof(std::uint32_t))), thread_([this] {
        while (true) {
          started_.acquire();
          if (!work_) return;
          std::exchange(work_, nullptr)();
          std::atomic_ref(done()).store(1);
        }
      }) {}

HostThread::~HostThread() { started_.release(); }

std::uint32_t& HostThread::done() const {
  return *static_cast<std::uint32_t*>(static_cast<void*>(flag_.get()));
}

void HostThread::start(std::function<void()> work) {
  std::atomic_ref(done()).store(0);
  work_ = std::move(work);
  started_.release();
}

void HostThread::queue_wait(cudaStream_t stream) const {
  // From the driver at run time, so that the worker still starts on a machine without one.
  static const auto wait =
      reinterpret_cast<CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned)>(
          dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamWaitValue32_v2"));
  if (wait(stream, reinterpret_cast<CUdeviceptr>(flag_.get()), 1, CU_STREAM_WAIT_VALUE_EQ) !=
      CUDA_SUCCESS)
    throw std::runtime_error("the driver refused to have a stream wait for the host");
}

}  // namespace parorch::cuda
