#include "worker/cuda/interconnect.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <thread>

#include "common/base/words.hpp"
#include "worker/cuda/communicators.hpp"
#include "worker/cuda/devices.hpp"
#include "worker/cuda/lt_matmul.hpp"
#include "worker/cuda/matmul.hpp"
#include "worker/cuda/telemetry.hpp"

namespace parorch::cuda {
namespace {

using comm::Collective;

ncclDataType_t nccl_type(const Call& call) {
  if (call.element != comm::Element::float8) {
    constexpr std::array kTypes = {ncclFloat32,  ncclFloat64, ncclFloat16,
                                   ncclBfloat16, ncclInt32,   ncclInt64};
    return kTypes.at(static_cast<std::size_t>(call.element));
  }
  if (!reduces(call.collective)) return ncclUint8;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
  static const bool capable = device_properties().major >= 9;
  if (capable) return ncclFloat8e4m3;
#endif
  throw Unsupported("NCCL reduces float8 only from version 2.24 and compute capability 9.0 on");
}

ncclRedOp_t nccl_operation(comm::Reduction reduction) {
  constexpr std::array kOperations = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg};
  return kOperations.at(static_cast<std::size_t>(reduction));
}

/// Returns the device that it has selected.
int start_up(int device) {
  // Only its log tells which transport NCCL has chosen.
  const char* level = std::getenv("NCCL_DEBUG");
  if (level == nullptr || lower_case(level) != "trace") setenv("NCCL_DEBUG", "INFO", 1);
  check(cudaSetDevice(device), "opening the GPU");
  return device;
}

/// Device memory that only grows.
struct Room {
  void grow(std::int64_t wanted) {
    if (wanted <= bytes) return;
    memory.reset();
    memory = allocate_device(bytes = wanted);
  }

  DeviceMemory memory;
  std::int64_t bytes = 0;
};

/// A bf16 matmul on a stream of its own.
class BackgroundMatmul {
 public:
  BackgroundMatmul() {
    constexpr std::int64_t kSide = 4096;
    op_.m = op_.n = op_.k = kSide;
    op_.a = op_.b = op_.out = {0, DType::bf16, 0, kSide * kSide};
    op_.out.offset = kSide * kSide;
    memory_ = allocate_device(2 * op_.a.bytes());
    context_ = {memory_.get(), &offset_, stream_.get()};
    check(cudaMemsetAsync(memory_.get(), 0x3c, op_.a.bytes(), stream_.get()), "filling a matrix");
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "starting");
    handle_.reset(handle);
    algorithm_ = matmul_.emplace(handle, op_, Fusion::none).candidates(op_, context_, 1).at(0);
    // Loading its kernel may wait for the whole device, which no collective must then be on.
    start();
    finish();
  }

  void start_after(const Event& event) {
    check(cudaStreamWaitEvent(stream_.get(), event.get()), "starting a matmul");
    start();
  }

  void finish() { check(cudaStreamSynchronize(stream_.get()), "running a matmul"); }

 private:
  void start() { check(matmul_->run(op_, algorithm_, context_, workspace_.get()), "multiplying"); }

  CudaStream stream_ = make_stream();
  DeviceMemory workspace_ = allocate_device(Matmuls::kWorkspaceBytes);
  DeviceMemory memory_;
  std::int64_t offset_ = 0;
  LaunchContext context_;
  op::Matmul op_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::optional<LtMatmul> matmul_;
  cublasLtMatmulAlgo_t algorithm_{};
};

class NcclInterconnect final : public Interconnect {
 public:
  explicit NcclInterconnect(const InterconnectOptions& options)
      : rank_(options.rank), device_(start_up(options.device)) {
    check(cudaMemsetAsync(token_.get(), 0, sizeof(float), stream_.get()), "zeroing");
  }

  int open(const std::string& name, const comm::Ranks& members, Rendezvous& rendezvous) override {
    groups_.push_back(join_group("NCCL's group: " + name, members, rank_, rendezvous));
    return static_cast<int>(groups_.size()) - 1;
  }

  void reserve(std::int64_t input_bytes, std::int64_t output_bytes) override {
    input_.grow(input_bytes);
    output_.grow(output_bytes);
  }

  void write_input(std::int64_t offset, std::span<const std::byte> bytes) override {
    copy(input_.memory.get() + offset, bytes.data(), bytes.size());
  }

  void read_output(std::int64_t offset, std::span<std::byte> bytes) override {
    copy(bytes.data(), output_.memory.get() + offset, bytes.size());
  }

  void spoil_output(std::int64_t offset, std::int64_t bytes) override {
    check(cudaMemsetAsync(output_.memory.get() + offset, 0xff, bytes, stream_.get()), "filling");
  }

  void queue(const Call& call) override {
    const ncclResult_t result = issue(call, groups_.at(call.group));
    if (result == ncclInvalidUsage || result == ncclInvalidArgument) {
      throw Unsupported(fmt::format("NCCL refuses this {}: {}", name_of(call.collective),
                                    ncclGetLastError(nullptr)));
    }
    check_nccl(result, name_of(call.collective));
  }

  double time_us(const Call& call, bool matmul) override {
    if (matmul && !matmul_) matmul_.emplace();
    check(cudaEventRecord(start_.get(), stream_.get()), "starting a timer");
    queue(call);
    check(cudaEventRecord(end_.get(), stream_.get()), "stopping a timer");
    if (matmul) matmul_->start_after(start_);
    // It polls, because a stream whose peer has died never ends and only NCCL knows.
    cudaError_t state = cudaErrorNotReady;
    while ((state = cudaEventQuery(end_.get())) == cudaErrorNotReady) {
      for (const GroupMember& group : groups_) group.poll(name_of(call.collective));
      std::this_thread::yield();
    }
    check(state, "running a collective");
    if (matmul) matmul_->finish();
    return 1000 * elapsed_ms(start_, end_);
  }

  void report(Json& figures) override {
    figures["machine"] = describe_libraries(Telemetry());
    int devices = 0;
    check(cudaGetDeviceCount(&devices), "looking for GPUs");
    for (int other = 0; other < devices; ++other) {
      // Of the links between two GPUs, only NVLink carries atomic operations.
      int atomic = 0;
      if (other != device_)
        cudaDeviceGetP2PAttribute(&atomic, cudaDevP2PAttrNativeAtomicSupported, device_, other);
      if (atomic != 0) figures["nvlink"].push_back(other);
    }
  }

 private:
  void copy(void* target, const void* source, std::size_t bytes) {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_.get()), "copying");
    check(cudaStreamSynchronize(stream_.get()), "copying");
  }

  ncclResult_t issue(const Call& call, const GroupMember& group) {
    const std::byte* in = input_.memory.get();
    std::byte* out = output_.memory.get();
    const ncclDataType_t type = nccl_type(call);
    const ncclRedOp_t operation = nccl_operation(call.reduction);
    ncclComm_t communicator = group.communicator;
    cudaStream_t stream = stream_.get();
    switch (call.collective) {
      case Collective::allreduce:
        return ncclAllReduce(in, out, call.part, type, operation, communicator, stream);
      case Collective::allgather:
        return ncclAllGather(in, out, call.part, type, communicator, stream);
      case Collective::reducescatter:
        return ncclReduceScatter(in, out, call.part, type, operation, communicator, stream);
      case Collective::broadcast:
        return ncclBroadcast(in, out, call.part, type, 0, communicator, stream);
      case Collective::reduce:
        return ncclReduce(in, out, call.part, type, operation, 0, communicator, stream);
      case Collective::barrier:
        return ncclAllReduce(token_.get(), token_.get(), 1, ncclFloat32, ncclSum, communicator,
                             stream);
      case Collective::alltoall:
      case Collective::alltoallsingle:
      case Collective::gather:
      case Collective::scatter:
      case Collective::sendrecv:
        return exchange(call, group);
    }
    unreachable();
  }

  /// The collectives that are sends and receives, as in nccl-tests and PyTorch.
  ncclResult_t exchange(const Call& call, const GroupMember& group) {
    const std::int64_t bytes = call.part * size_of(call.element);
    const auto send = [&](int part, int peer) {
      check_nccl(ncclSend(input_.memory.get() + part * bytes, call.part, nccl_type(call), peer,
                          group.communicator, stream_.get()),
                 "a send");
    };
    const auto receive = [&](int part, int peer) {
      check_nccl(ncclRecv(output_.memory.get() + part * bytes, call.part, nccl_type(call), peer,
                          group.communicator, stream_.get()),
                 "a receive");
    };
    check_nccl(ncclGroupStart(), name_of(call.collective));
    if (call.collective == Collective::sendrecv) {
      send(0, call.to);
      receive(0, call.from);
      return ncclGroupEnd();
    }
    const bool gathers = call.collective == Collective::gather;
    const bool scatters = call.collective == Collective::scatter;
    if (gathers) send(0, 0);
    if (scatters) receive(0, 0);
    for (int peer = 0; peer < group.size; ++peer) {
      if (!gathers && (!scatters || group.index == 0)) send(peer, peer);
      if (!scatters && (!gathers || group.index == 0)) receive(peer, peer);
    }
    return ncclGroupEnd();
  }

  int rank_;
  int device_;  ///< Before the rest, which are made on it.
  CudaStream stream_ = make_stream(1);
  Event start_ = make_event(true);
  Event end_ = make_event(true);
  DeviceMemory token_ = allocate_device(sizeof(float));
  Room input_, output_;
  std::vector<GroupMember> groups_;
  std::optional<BackgroundMatmul> matmul_;
};

}  // namespace

std::unique_ptr<Interconnect> make_interconnect(const InterconnectOptions& options) {
  return std::make_unique<NcclInterconnect>(options);
}

}  // namespace parorch::cuda
