#include "worker/cuda/offload.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "common/base/text.hpp"

namespace parorch::cuda {

// Pinning memory of our own keeps its huge pages and its place near the optimizer's cores.
Offloading::Offloading(const MemoryPlan& plan, int threads, bool beside_nccl,
                       std::function<void()> tick)
    : plan_(plan), host_(plan, threads, std::move(tick)) {
  if (beside_nccl) thread_.emplace();
  if (plan.pinned_bytes == 0) return;
  constexpr std::int64_t kPageBytes = 4096;
  const cudaError_t result = cudaHostRegister(host_.data(), round_up(plan.pinned_bytes, kPageBytes),
                                              cudaHostRegisterDefault);
  if (result == cudaSuccess) {
    pinned_.reset(host_.data());
    return;
  }
  cudaGetLastError();
  refusal_ = fmt::format(
      "the driver would not pin {} of host memory ({}), so this ran as with --pin-memory=false; "
      "check ulimit -l",
      format_bytes(plan.pinned_bytes), cudaGetErrorString(result));
}

void* Offloading::on_host(const Tensor& tensor) const {
  return plan_.on_host(tensor) ? host_.address(tensor) : nullptr;
}

void Offloading::issue(const Op& operation, const LaunchContext& context) {
  if (const auto* copy = std::get_if<op::Copy>(&operation)) {
    const bool up = plan_.on_host(copy->from);
    // The driver may read pageable memory during the call, before the stream has got this far.
    if (up && !pinned()) check(cudaStreamSynchronize(context.stream), "waiting for the host");
    check(cudaMemcpyAsync(up ? context.at(copy->to) : on_host(copy->to),
                          up ? on_host(copy->from) : context.at(copy->from), copy->to.bytes(),
                          up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, context.stream),
          "copying between the device and the host");
    return;
  }
  const auto perform = [](void* data) {
    const auto* call = static_cast<const Call*>(data);
    const auto work = [call] { call->self->host_.perform(*call->operation); };
    call->self->thread_ ? call->self->thread_->start(work) : work();
  };
  Call& call = calls_.try_emplace(&operation, Call{this, &operation}).first->second;
  check(cudaLaunchHostFunc(context.stream, perform, &call), "queueing the host's work");
  if (thread_) thread_->queue_wait(context.stream);
}

void Offloading::report(Json& figures) const {
  host_.report(figures);
  if (refusal_.empty()) return;
  figures["offload"]["pinned_gb"] = 0;
  figures["notes"].push_back(refusal_);
}

}  // namespace parorch::cuda
