#include "worker/cuda/host_thread.hpp"

#include <cuda.h>

#include <atomic>
#include <stdexcept>
#include <utility>

#include "worker/cuda/runtime/driver.hpp"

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
  static const auto wait = driver_function<CUresult(CUstream, CUdeviceptr, cuuint32_t, unsigned)>(
      "cuStreamWaitValue32_v2");
  if (wait(stream, reinterpret_cast<CUdeviceptr>(flag_.get()), 1, CU_STREAM_WAIT_VALUE_EQ) !=
      CUDA_SUCCESS)
    throw std::runtime_error("the driver refused to have a stream wait for the host");
}

}  // namespace parorch::cuda
