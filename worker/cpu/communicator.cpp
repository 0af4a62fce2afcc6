#include "worker/cpu/communicator.hpp"

#include <fmt/format.h>
#include <gloo/allreduce.h>
#include <gloo/config.h>
#include <gloo/types.h>

#include <algorithm>
#include <span>

#include "worker/cpu/gloo.hpp"
#include "worker/cpu/kernels/vectors.hpp"
#include "worker/cpu/network.hpp"

namespace parorch::cpu {
namespace {

constexpr std::size_t kInboxFloats = 1U << 20U;
/// A longer all-reduce goes round Gloo's ring, which sends fewer bytes.
constexpr std::size_t kMostForEveryRank = 1U << 16U;

using Floats = std::span<float>;

/// One collective. Gloo's own pass data round a ring, and each hop waits for a process to be
/// scheduled, so these send to every rank at once. That also avoids Gloo's reduce-scatter, which
/// shrinks the sockets' buffers and so slows every later collective a hundredfold.
class GroupCall {
 public:
  GroupCall(const Context& group, std::uint32_t turn, std::vector<float>& inbox)
      : group_(group), turn_(turn), inbox_(inbox), room_(kInboxFloats / group->size) {}

  void all_reduce(Floats data) const {
    if (data.size() <= std::min(room_, kMostForEveryRank)) {
      sum_into(data, [&](int /*rank*/) { return data; });
      return;
    }
    gloo::AllreduceOptions options(group_);
    options.setOutput(data.data(), data.size());
    options.setReduceFunction([](void* out, const void* a, const void* b, std::size_t count) {
      add(static_cast<const float*>(a), static_cast<const float*>(b), static_cast<float*>(out),
          static_cast<std::int64_t>(count));
    });
    options.setTag(turn_);
    gloo::allreduce(options);
  }

  void all_gather(Floats part, Floats whole) const {
    exchange([&](int /*rank*/) { return part; },
             [&](int rank) { return whole.subspan(rank * part.size(), part.size()); });
  }

  void all_to_all(Floats from, Floats to) const {
    const std::size_t each = from.size() / group_->size;
    exchange([&](int rank) { return from.subspan(rank * each, each); },
             [&](int rank) { return to.subspan(rank * each, each); });
  }

  void send_receive(Floats from, Floats to, int distance) const {
    const auto slot = gloo::Slot::build(kCollectiveSlots, turn_);
    const auto incoming = group_->createUnboundBuffer(to.data(), to.size_bytes());
    const auto outgoing = group_->createUnboundBuffer(from.data(), from.size_bytes());
    incoming->recv((group_->rank + group_->size - distance) % group_->size, slot);
    outgoing->send((group_->rank + distance) % group_->size, slot);
    incoming->waitRecv();
    outgoing->waitSend();
  }

  void reduce_scatter(Floats whole, Floats part) const {
    for (std::size_t at = 0; at < part.size(); at += room_) {
      const std::size_t count = std::min(room_, part.size() - at);
      sum_into(part.subspan(at, count),
               [&](int rank) { return whole.subspan(rank * part.size() + at, count); });
    }
  }

 private:
  using ByRank = std::function<Floats(int)>;

  /// Sends each rank, this one too, `outgoing(rank)`, and takes what it sends in `incoming(rank)`.
  void exchange(const ByRank& outgoing, const ByRank& incoming) const {
    const auto slot = gloo::Slot::build(kCollectiveSlots, turn_);
    const auto buffer_of = [&](Floats data) {
      return group_->createUnboundBuffer(data.data(), data.size_bytes());
    };
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> sends;
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> receives;
    for (int distance = 1; distance < group_->size; ++distance) {
      const int peer = (group_->rank + distance) % group_->size;
      receives.emplace_back(buffer_of(incoming(peer)))->recv(peer, slot);
      sends.emplace_back(buffer_of(outgoing(peer)))->send(peer, slot);
    }
    const Floats own = outgoing(group_->rank);
    add(own.data(), nullptr, incoming(group_->rank).data(), std::ssize(own));
    for (const auto& receive : receives) receive->waitRecv();
    for (const auto& send : sends) send->waitSend();
  }

  /// Adds in the order of the ranks, so that all who sum the same values get the same bits.
  void sum_into(Floats sums, const ByRank& outgoing) const {
    inbox_.resize(std::max(inbox_.size(), group_->size * sums.size()));
    const auto from = [&](int rank) { return inbox_.data() + rank * sums.size(); };
    exchange(outgoing, [&](int rank) { return Floats(from(rank), sums.size()); });
    for (int rank = 0; rank < group_->size; ++rank) {
      add(rank > 0 ? sums.data() : nullptr, from(rank), sums.data(), std::ssize(sums));
    }
  }

  const Context& group_;
  std::uint32_t turn_;
  std::vector<float>& inbox_;
  std::size_t room_;  ///< In the inbox, for each rank.
};

void pass_message(const Context& group, Floats data, int peer, int tag, bool sending) {
  const auto slot = gloo::Slot::build(kMessageSlots, static_cast<std::uint32_t>(tag));
  const auto buffer = group->createUnboundBuffer(data.data(), data.size_bytes());
  if (sending) {
    buffer->send(peer, slot);
    buffer->waitSend();
  } else {
    buffer->recv(peer, slot);
    buffer->waitRecv();
  }
}

void greet(const Context& group, std::vector<float>& inbox) {
  std::array<float, 1> count = {1};
  GroupCall(group, 0, inbox).all_reduce(count);
  if (count[0] != static_cast<float>(group->size)) {
    throw CommunicationError(fmt::format("Gloo summed {} ones to {}", group->size, count[0]),
                             false);
  }
}

}  // namespace

void Communicator::connect(const Program& program, Rendezvous& rendezvous, int nodes) {
  never_preempt_on_waking();
  guarded([&] {
    Device device;
    for (int g = 0; g < kGroups; ++g) {
      const std::vector<int>& members = program.groups.at(g);
      if (members.empty()) continue;
      if (!device) device = open_device(choose_interface(nodes));
      const std::string name = fmt::format("{}/{}", g, members.front());
      groups_.at(g) = open_context(device, name, members, program.rank, rendezvous);
      greet(groups_.at(g), inboxes_.front());
    }
  });
}

void Communicator::run(const Instruction& instruction, std::uint32_t turn, const Address& address) {
  const Op& operation = instruction.op;
  const Context& group = groups_.at(static_cast<std::size_t>(group_of(operation).value()));
  const auto floats = [&](const Tensor& tensor) {
    return std::span(static_cast<float*>(address(tensor)), static_cast<std::size_t>(tensor.count));
  };
  const GroupCall collective(group, turn, inboxes_.at(index_of(instruction.stream)));
  guarded([&] {
    if (const auto* reduce = std::get_if<op::AllReduce>(&operation)) {
      collective.all_reduce(floats(reduce->data));
    } else if (const auto* gather = std::get_if<op::AllGather>(&operation)) {
      collective.all_gather(floats(gather->part), floats(gather->whole));
    } else if (const auto* scatter = std::get_if<op::ReduceScatter>(&operation)) {
      collective.reduce_scatter(floats(scatter->whole), floats(scatter->part));
    } else if (const auto* trade = std::get_if<op::AllToAll>(&operation)) {
      collective.all_to_all(floats(trade->from), floats(trade->to));
    } else if (const auto* shift = std::get_if<op::SendReceive>(&operation)) {
      collective.send_receive(floats(shift->from), floats(shift->to), shift->distance);
    } else if (const auto* send = std::get_if<op::Send>(&operation)) {
      pass_message(group, floats(send->data), send->peer, send->tag, true);
    } else {
      const auto& receive = std::get<op::Receive>(operation);
      pass_message(group, floats(receive.data), receive.peer, receive.tag, false);
    }
  });
}

void Communicator::break_connections() {
  try {
    guarded([&] {
      for (const Context& group : groups_) {
        if (group) group->closeConnections();
      }
      for (const Context& group : groups_) {
        if (group) greet(group, inboxes_.front());
      }
      // A rank on its own has no connection, so it loses its network instead.
      open_device("unplugged");
    });
  } catch (const CommunicationError& error) {
    throw CommunicationError(error.what(), false);
  }
}

std::string gloo_version() {
  return fmt::format("{}.{}.{}", GLOO_VERSION_MAJOR, GLOO_VERSION_MINOR, GLOO_VERSION_PATCH);
}

}  // namespace parorch::cpu
