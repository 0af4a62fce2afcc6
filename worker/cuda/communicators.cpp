#include "worker/cuda/communicators.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {
namespace {

ncclDataType_t nccl_type(const Tensor& tensor) {
  return tensor.type == DType::bf16 ? ncclBfloat16 : ncclFloat32;
}

constexpr const char* kLaunchOrder = "NCCL_LAUNCH_ORDER_IMPLICIT";
constexpr int kFirstWithLaunchOrder = 22600;

int loaded_version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

/// From sends and receives, since NCCL has had a call for it only from 2.28 on.
void all_to_all(const GroupMember& member, const std::byte* from, std::byte* to,
                std::size_t bytes_each, cudaStream_t stream) {
  constexpr std::string_view kDoing = op::AllToAll::kName;
  check_nccl(ncclGroupStart(), kDoing);
  for (int peer = 0; peer < member.size; ++peer) {
    check_nccl(ncclSend(from + peer * bytes_each, bytes_each, ncclUint8, peer, member.communicator,
                        stream),
               kDoing);
    check_nccl(
        ncclRecv(to + peer * bytes_each, bytes_each, ncclUint8, peer, member.communicator, stream),
        kDoing);
  }
  check_nccl(ncclGroupEnd(), kDoing);
}

/// Each group, kind, type and count of one rank's part that the step has, the count within the
/// scratch. A group's ranks all have the same, and the order keeps different groups from deadlock.
std::set<std::tuple<Group, std::string_view, DType, std::int64_t>> distinct_collectives(
    const Program& program) {
  std::set<std::tuple<Group, std::string_view, DType, std::int64_t>> all;
  const auto add = [&]<class Collective>(const Collective& op, const Tensor& part,
                                         std::int64_t parts) {
    const std::int64_t most = Communicators::kExerciseBytes / size_of(part.type) / parts;
    all.emplace(op.group, Collective::kName, part.type, std::min(part.count, most));
  };
  for (const Instruction& instruction : program.step) {
    if (const auto* op = std::get_if<op::AllReduce>(&instruction.op)) add(*op, op->data, 1);
    if (const auto* op = std::get_if<op::AllGather>(&instruction.op))
      add(*op, op->part, std::ssize(program.members(op->group)));
    if (const auto* op = std::get_if<op::ReduceScatter>(&instruction.op))
      add(*op, op->part, std::ssize(program.members(op->group)));
  }
  return all;
}

/// The user's own settings win.
void default_settings(const Program& program) {
  setenv("NCCL_DEBUG", "WARN", 0);  // A failure's cause goes to the rank's log.
  const auto groups = std::ranges::count_if(program.groups, [](auto& g) { return !g.empty(); });
  if (groups > 1) setenv(kLaunchOrder, "1", 0);
}

}  // namespace

// NCCL has no code for running out of memory, and several for a lost peer; its text tells.
void check_nccl(ncclResult_t result, std::string_view doing) {
  if (result == ncclSuccess) return;
  std::string detail = ncclGetLastError(nullptr);
  std::ranges::replace(detail, '\n', ' ');
  const std::string message =
      fmt::format("NCCL failed in {}: {}: {}", doing, ncclGetErrorString(result), detail);
  const auto mentions = [&](const char* words) { return detail.find(words) != std::string::npos; };
  if (mentions("out of memory") || mentions("CUDA calloc")) throw OutOfMemory(message);
  throw CommunicationError(message, result == ncclRemoteError || mentions("closed by remote") ||
                                        mentions("reset by peer") || mentions("Broken pipe") ||
                                        mentions("Connection refused"));
}

GroupMember join_group(const std::string& key, const std::vector<int>& ranks, int rank,
                       Rendezvous& rendezvous) {
  GroupMember member{.index = static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin()),
                     .size = static_cast<int>(ranks.size())};
  ncclUniqueId id{};
  // Only in a projected run, where no other rank makes or takes an id.
  if (void* announce = dlsym(RTLD_DEFAULT, "parorch_standin_next_group")) {
    reinterpret_cast<void (*)(const int*, int)>(announce)(ranks.data(), member.size);
  } else if (member.index == 0) {
    check_nccl(ncclGetUniqueId(&id), "set-up");
    rendezvous.put(key, {id.internal, sizeof id.internal});
  } else {
    rendezvous.get(key).copy(id.internal, sizeof id.internal);
  }
  check_nccl(ncclCommInitRank(&member.communicator, member.size, id, member.index), "set-up");
  return member;
}

void GroupMember::poll(std::string_view doing) const {
  ncclResult_t background = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(communicator, &background), "polling");
  if (background != ncclInProgress) check_nccl(background, doing);
}

void Communicators::connect(const Program& program, Rendezvous& rendezvous,
                            const std::function<void()>& tick) {
  default_settings(program);
  for (std::size_t g = 0; g < kGroups; ++g) {
    const std::vector<int>& ranks = program.groups.at(g);
    if (ranks.empty()) continue;
    const std::string key =
        fmt::format("NCCL's {} group of rank {}", name_of(static_cast<Group>(g)), ranks[0]);
    members_.at(g) = join_group(key, ranks, program.rank, rendezvous);
    tick();
  }
}

void Communicators::exercise(const Program& program, std::byte* scratch,
                             cudaStream_t stream) const {
  constexpr std::string_view kDoing = "its first collective";
  constexpr std::size_t kMessageBytes = std::size_t{4} << 20;
  constexpr std::size_t kCount = kMessageBytes / sizeof(float);
  for (const auto& [group, kind, type, count] : distinct_collectives(program)) {
    const Tensor part{0, type, 0, count};
    const std::int64_t start = 0;
    const LaunchContext context{scratch, &start, stream};
    if (kind == op::AllReduce::kName) run(op::AllReduce{group, part}, context);
    // In place: a rank's part lies where it does in the whole.
    const Tensor own =
        part.slice(count * members_.at(static_cast<std::size_t>(group)).index, count);
    if (kind == op::AllGather::kName) run(op::AllGather{group, own, part}, context);
    if (kind == op::ReduceScatter::kName) run(op::ReduceScatter{group, part, own}, context);
  }
  for (const GroupMember& member : members_) {
    ncclComm_t communicator = member.communicator;
    if (communicator == nullptr) continue;
    if (communicator == of(Group::expert) || communicator == of(Group::context))
      all_to_all(member, scratch, scratch + kMessageBytes / 2, kMessageBytes / 2 / member.size,
                 stream);
    if (communicator != of(Group::pipeline)) continue;
    check_nccl(ncclGroupStart(), kDoing);
    for (const int hop : {1, member.size - 1}) {
      const int to = (member.index + hop) % member.size;
      const int from = (member.index + member.size - hop) % member.size;
      check_nccl(ncclSend(scratch, kCount / 2, ncclFloat32, to, communicator, stream), kDoing);
      check_nccl(ncclRecv(scratch + kMessageBytes / 2, kCount / 2, ncclFloat32, from, communicator,
                          stream),
                 kDoing);
    }
    check_nccl(ncclGroupEnd(), kDoing);
  }
}

void Communicators::run(const op::AllReduce& op, const LaunchContext& context) const {
  check_nccl(ncclAllReduce(context.at(op.data), context.at(op.data), op.data.count,
                           nccl_type(op.data), ncclSum, of(op.group), context.stream),
             op::AllReduce::kName);
}

void Communicators::run(const op::AllGather& op, const LaunchContext& context) const {
  check_nccl(ncclAllGather(context.at(op.part), context.at(op.whole), op.part.count,
                           nccl_type(op.part), of(op.group), context.stream),
             op::AllGather::kName);
}

void Communicators::run(const op::ReduceScatter& op, const LaunchContext& context) const {
  check_nccl(ncclReduceScatter(context.at(op.whole), context.at(op.part), op.part.count,
                               nccl_type(op.part), ncclSum, of(op.group), context.stream),
             op::ReduceScatter::kName);
}

void Communicators::run(const op::AllToAll& op, const LaunchContext& context) const {
  const GroupMember& member = members_.at(static_cast<std::size_t>(op.group));
  all_to_all(member, context.at<std::byte>(op.from), context.at<std::byte>(op.to),
             op.from.bytes() / member.size, context.stream);
}

void Communicators::run(const op::SendReceive& op, const LaunchContext& context) const {
  constexpr std::string_view kDoing = op::SendReceive::kName;
  const auto& [communicator, index, size] = members_.at(static_cast<std::size_t>(op.group));
  check_nccl(ncclGroupStart(), kDoing);
  check_nccl(ncclSend(context.at(op.from), op.from.count, nccl_type(op.from),
                      (index + op.distance) % size, communicator, context.stream),
             kDoing);
  check_nccl(ncclRecv(context.at(op.to), op.to.count, nccl_type(op.to),
                      (index + size - op.distance) % size, communicator, context.stream),
             kDoing);
  check_nccl(ncclGroupEnd(), kDoing);
}

void Communicators::run(const op::Send& op, const LaunchContext& context) const {
  check_nccl(ncclSend(context.at(op.data), op.data.count, nccl_type(op.data), op.peer, of(op.group),
                      context.stream),
             op::Send::kName);
}

void Communicators::run(const op::Receive& op, const LaunchContext& context) const {
  check_nccl(ncclRecv(context.at(op.data), op.data.count, nccl_type(op.data), op.peer, of(op.group),
                      context.stream),
             op::Receive::kName);
}

void Communicators::poll() const {
  for (std::size_t g = 0; g < kGroups; ++g) {
    if (members_.at(g).communicator == nullptr) continue;
    members_.at(g).poll(fmt::format("the {} group", name_of(static_cast<Group>(g))));
  }
}

void Communicators::send_nowhere(cudaStream_t stream) const {
  GroupMember member = std::ranges::max(members_, {}, &GroupMember::size);
  if (member.communicator == nullptr) {
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "set-up");
    check_nccl(ncclCommInitRank(&member.communicator, 1, id, 0), "set-up");
  }
  check_nccl(ncclSend(nullptr, 0, ncclFloat32, member.size + 1, member.communicator, stream),
             op::Send::kName);
}

int Communicators::count() const {
  return static_cast<int>(std::ranges::count_if(members_, [](auto& m) { return m.size > 0; }));
}

bool Communicators::needs_ordering() const {
  const char* setting = std::getenv(kLaunchOrder);
  const bool on = setting != nullptr && std::string_view(setting) != "0";
  return count() > 1 && !(on && loaded_version() >= kFirstWithLaunchOrder);
}

std::string Communicators::ordering_note(bool in_graph) const {
  // NCCL's own order serialises too, unless it and the driver are new enough to order launches.
  const bool can_overlap =
      in_graph ? loaded_version() >= 22700 && driver_cuda() >= 12090 : driver_cuda() >= 12030;
  if (count() < 2 || (can_overlap && !needs_ordering())) return "";
  return fmt::format(
      "collectives of different groups run one at a time, which slows mixed layouts; to overlap "
      "they need NCCL 2.27 and a driver for CUDA 12.9, or with --graph=false 2.26 and 12.3, and {} "
      "not 0 (here: NCCL {}, driver for CUDA {})",
      kLaunchOrder, library_version(), cuda_version(driver_cuda()));
}

std::string Communicators::library_version() { return dotted_version(loaded_version()); }

}  // namespace parorch::cuda
