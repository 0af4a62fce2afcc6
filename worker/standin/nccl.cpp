// NCCL's entry points, for one rank whose peers are not there. Preloaded, they take the place of
// those of whichever NCCL the program has; what needs no communicator is left to that one.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "worker/standin/device.hpp"
#include "worker/standin/link.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

struct ncclComm {
  /// A function that only the real NCCL has finds no magic number here, and returns an error.
  std::array<std::uint64_t, 8> no_magic{};
  parorch::standin::Group group;
  int device = 0;
  std::map<int, parorch::standin::Reduction> custom_reductions;
};

namespace parorch::standin {
namespace {

constexpr int kBuiltInReductions = 5;

/// NCCL's interface has no other place for state than the process and the thread.
struct Process {
  std::atomic<int> communicators = 0;
  std::atomic<double> modelled_ms = 0;
  std::atomic<bool> leaves_integers = false;
};
Process process;

struct Thread {
  std::vector<int> next_group;
  int group_depth = 0;
  std::map<std::pair<ncclComm_t, cudaStream_t>, std::vector<Call>> grouped;
};
thread_local Thread thread;

const StandInSettings& settings() {
  static const StandInSettings given = [] {
    const char* text = std::getenv(kStandInVariable);
    const auto parsed = StandInSettings::parse(text == nullptr ? "" : text);
    if (!parsed) refuse(std::string("has changed ") + kStandInVariable);
    return *parsed;
  }();
  return given;
}

/// NCCL is told only a group's size, and its time depends on the nodes that it spans.
std::vector<int> ranks_of_new_group(int size) {
  std::vector<int> ranks = std::exchange(thread.next_group, {});
  if (std::ssize(ranks) == size) return ranks;
  if (size == 1) return {settings().rank};
  if (size != settings().ranks && settings().ranks > settings().node_size) {
    refuse("makes a communicator of " + std::to_string(size) +
           " unknown ranks outside torch.distributed");
  }
  ranks.resize(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

ncclResult_t flush() {
  ncclResult_t result = ncclSuccess;
  for (const auto& [place, calls] : std::exchange(thread.grouped, {})) {
    const Answer reply = answer(calls, place.first->group, settings());
    if (reply.unknown_integers && !process.leaves_integers)
      refuse("waits for integers from another rank");
    process.modelled_ms += reply.ms;
    if (launch(reply, place.second) != cudaSuccess) result = ncclUnhandledCudaError;
  }
  return result;
}

Type type_of(ncclDataType_t type) {
  if (static_cast<int>(type) >= kTypes) refuse("uses NCCL's data type " + std::to_string(type));
  return static_cast<Type>(type);
}

Reduction reduction_of(ncclRedOp_t op, ncclComm_t comm) {
  if (op == ncclSum) return {Reduction::Kind::sum};
  if (op == ncclProd) return {Reduction::Kind::product};
  return op < kBuiltInReductions ? Reduction{} : comm->custom_reductions[op];
}

double number_at(const void* scalar, Type type) {
  const auto as = [&]<class T>(T /*kind*/) { return *static_cast<const T*>(scalar); };
  if (type == Type::f32) return as(0.0F);
  if (type == Type::f64) return as(0.0);
  if (type == Type::bf16) return __bfloat162float(as(__nv_bfloat16{}));
  if (type != Type::f16) refuse("scales a sum of integers or 8-bit numbers");
  return __half2float(as(__half{}));
}

ncclResult_t post(const Call& call, ncclComm_t comm, cudaStream_t stream) {
  if (call.peer < 0 || call.peer >= comm->group.size()) return ncclInvalidArgument;
  thread.grouped[{comm, stream}].push_back(call);
  return thread.group_depth > 0 ? ncclSuccess : flush();
}

/// Exchanges a part with every rank, as NCCL's own all-to-all, gather and scatter do. The part of
/// rank r is r × its stride from the start.
ncclResult_t exchange_parts(const void* from, std::size_t from_stride, void* to, std::size_t count,
                            ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t size = size_of(type_of(type));
  ncclGroupStart();
  for (int peer = 0; peer < comm->group.size(); ++peer) {
    ncclSend(static_cast<const char*>(from) + peer * from_stride * size, count, type, peer, comm,
             stream);
    ncclRecv(static_cast<char*>(to) + peer * count * size, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

// For the Python hook and the built-in worker, which know what NCCL is not told.

void parorch_standin_next_group(const int* ranks, int count) {
  thread.next_group.assign(ranks, ranks + count);
}

/// The caller writes integers that are to be received itself, before the call.
void parorch_standin_leave_integers() { process.leaves_integers = true; }

/// How many there are of more than one rank; each would have buffers on the GPU.
int parorch_standin_communicators() { return process.communicators; }

double parorch_standin_modelled_ms() { return process.modelled_ms; }

// Communicators.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {"parorch"};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId /*id*/, int rank) {
  *comm = new ncclComm{.group = {ranks_of_new_group(ranks), rank}};
  if (ranks > 1) report_communicators(++process.communicators);
  cudaGetDevice(&(*comm)->device);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int /*count*/,
                                      ncclUniqueId* ids, ncclConfig_t* /*config*/) {
  return ncclCommInitRank(comm, ranks, *ids, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm != nullptr && comm->group.size() > 1) --process.communicators;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  *ranks = comm->group.size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->group.index;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* buffer, size_t /*bytes*/, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t /*comm*/, void* /*handle*/) { return ncclSuccess; }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  auto& known = comm->custom_reductions;
  *op = static_cast<ncclRedOp_t>(known.empty() ? kBuiltInReductions : known.rbegin()->first + 1);
  known[*op] = residence == ncclScalarDevice
                   ? Reduction{Reduction::Kind::sum, 1, scalar}
                   : Reduction{Reduction::Kind::sum, number_at(scalar, type_of(type))};
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  comm->custom_reductions.erase(op);
  return ncclSuccess;
}

// Communication.

ncclResult_t ncclGroupStart() {
  ++thread.group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (thread.group_depth == 0) return ncclInvalidUsage;
  return --thread.group_depth > 0 ? ncclSuccess : flush();
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return post({Call::Kind::all_reduce, from, to, count, type_of(type), 0, reduction_of(op, comm)},
              comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return post({Call::Kind::all_gather, from, to, count, type_of(type)}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return post(
      {Call::Kind::reduce_scatter, from, to, count, type_of(type), 0, reduction_of(op, comm)}, comm,
      stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return post({Call::Kind::broadcast, from, to, count, type_of(type), root}, comm, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return post({Call::Kind::reduce, from, to, count, type_of(type), root, reduction_of(op, comm)},
              comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return post({Call::Kind::send, from, nullptr, count, type_of(type), peer}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post({Call::Kind::receive, nullptr, to, count, type_of(type), peer}, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return exchange_parts(from, count, to, count, type, comm, stream);
}

ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  if (root != comm->group.index) return ncclSend(from, count, type, root, comm, stream);
  return exchange_parts(from, 0, to, count, type, comm, stream);
}

ncclResult_t ncclScatter(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; root == comm->group.index && peer < comm->group.size(); ++peer) {
    ncclSend(static_cast<const char*>(from) + peer * count * size_of(type_of(type)), count, type,
             peer, comm, stream);
  }
  ncclRecv(to, count, type, root, comm, stream);
  return ncclGroupEnd();
}

}  // extern "C"
}  // namespace parorch::standin

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
