#include "worker/cpu/communicator.hpp"

#include <fmt/core.h>
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/config.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/types.h>

#include <algorithm>
#include <span>

#include "worker/cpu/kernels/vectors.hpp"
#include "worker/cpu/network.hpp"

namespace parorch::cpu {
namespace {

using Context = std::shared_ptr<gloo::Context>;

// Gloo must have a timeout, but stalls are for the orchestrator to judge: it sees every rank.
constexpr std::chrono::hours kTimeout{24};
constexpr std::int64_t kInboxFloats = 1 << 18;
// Slots start with a byte that names their use; Gloo's own collectives count from 1.
constexpr std::uint8_t kScatterSlots = 0x70;
constexpr std::uint8_t kMessageSlots = 0x71;

class Store : public gloo::rendezvous::Store {
 public:
  Store(Rendezvous& rendezvous, std::string prefix)
      : rendezvous_(rendezvous), prefix_(std::move(prefix)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    rendezvous_.put(prefix_ + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = rendezvous_.get(prefix_ + key);
    return {value.begin(), value.end()};
  }
  using gloo::rendezvous::Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  Rendezvous& rendezvous_;
  std::string prefix_;
};

/// Newer versions of Gloo share the ownership of the store.
template <class Mesh>
void connect_mesh(Mesh& mesh, const std::shared_ptr<Store>& store,
                  std::shared_ptr<gloo::transport::Device>& device) {
  if constexpr (requires { mesh.connectFullMesh(store, device); }) {
    mesh.connectFullMesh(store, device);
  } else {
    mesh.connectFullMesh(*store, device);
  }
}

std::shared_ptr<gloo::transport::Device> open_device(const std::string& interface) {
  gloo::transport::tcp::attr attributes;
  attributes.iface = interface;
  return gloo::transport::tcp::CreateDevice(attributes);
}

/// Runs `work`, and turns Gloo's two kinds of exception into ours.
template <class Work>
void guarded(Work work) {
  const auto fail = [](const std::string& text) {
    const auto says = [&](const char* words) { return text.find(words) != std::string::npos; };
    throw CommunicationError("Gloo: " + text,
                             says("by peer") || says("Broken pipe") || says("Connection refused"));
  };
  try {
    work();
  } catch (const gloo::Exception& error) {
    fail(error.what());
  } catch (const gloo::EnforceNotMet& error) {
    fail(error.what());
  }
}

void all_reduce(const Context& group, std::span<float> data, std::uint32_t turn) {
  gloo::AllreduceOptions options(group);
  options.setOutput(data.data(), data.size());
  options.setReduceFunction([](void* out, const void* a, const void* b, std::size_t count) {
    add(static_cast<const float*>(a), static_cast<const float*>(b), static_cast<float*>(out),
        static_cast<std::int64_t>(count));
  });
  options.setTag(turn);
  gloo::allreduce(options);
}

void all_gather(const Context& group, std::span<const float> part, std::span<float> whole,
                std::uint32_t turn) {
  add(part.data(), nullptr, whole.data() + group->rank * part.size(), std::ssize(part));
  gloo::AllgatherOptions options(group);
  options.setOutput(whole.data(), whole.size());
  options.setTag(turn);
  gloo::allgather(options);
}

/// Each rank sends every other its part directly. Gloo's own reduce-scatter would overwrite
/// `whole`, and shrinks the sockets' buffers, which slows every later collective a hundredfold.
void reduce_scatter(const Context& group, std::span<float> whole, std::span<float> part,
                    std::uint32_t turn, std::vector<float>& inbox) {
  const auto slot = gloo::Slot::build(kScatterSlots, turn);
  inbox.resize(kInboxFloats);
  const auto outgoing = group->createUnboundBuffer(whole.data(), whole.size_bytes());
  const auto incoming = group->createUnboundBuffer(inbox.data(), inbox.size() * sizeof(float));
  add(whole.data() + group->rank * part.size(), nullptr, part.data(), std::ssize(part));
  for (int distance = 1; distance < group->size; ++distance) {
    const int to = (group->rank + distance) % group->size;
    const int from = (group->rank + group->size - distance) % group->size;
    for (std::size_t at = 0; at < part.size(); at += inbox.size()) {
      const std::span<float> sums = part.subspan(at, std::min(inbox.size(), part.size() - at));
      incoming->recv(from, slot, 0, sums.size_bytes());
      outgoing->send(to, slot, (to * part.size() + at) * sizeof(float), sums.size_bytes());
      incoming->waitRecv();
      add(sums.data(), inbox.data(), sums.data(), std::ssize(sums));
      outgoing->waitSend();
    }
  }
}

void pass_message(const Context& group, std::span<float> data, int peer, int tag, bool sending) {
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

void greet(const Context& group) {
  std::array<float, 1> count = {1};
  all_reduce(group, count, 0);
  if (count[0] != static_cast<float>(group->size)) {
    throw CommunicationError(fmt::format("Gloo summed {} ones to {}", group->size, count[0]),
                             false);
  }
}

}  // namespace

void Communicator::connect(const Program& program, Rendezvous& rendezvous, int nodes) {
  guarded([&] {
    std::shared_ptr<gloo::transport::Device> device;
    for (int g = 0; g < kGroups; ++g) {
      const std::vector<int>& members = program.groups.at(g);
      if (members.empty()) continue;
      if (!device) device = open_device(choose_interface(nodes));
      const auto place = std::ranges::find(members, program.rank) - members.begin();
      const auto mesh = std::make_shared<gloo::rendezvous::Context>(
          static_cast<int>(place), static_cast<int>(members.size()));
      mesh->setTimeout(kTimeout);
      const std::string prefix = fmt::format("gloo/{}/{}/", g, members.front());
      connect_mesh(*mesh, std::make_shared<Store>(rendezvous, prefix), device);
      groups_.at(g) = mesh;
      greet(mesh);
    }
  });
}

void Communicator::run(const Instruction& instruction, std::uint32_t turn, const Address& address) {
  const Op& operation = instruction.op;
  const Context& group = groups_.at(static_cast<std::size_t>(group_of(operation).value()));
  const auto floats = [&](const Tensor& tensor) {
    return std::span(static_cast<float*>(address(tensor)), static_cast<std::size_t>(tensor.count));
  };
  guarded([&] {
    if (const auto* reduce = std::get_if<op::AllReduce>(&operation)) {
      all_reduce(group, floats(reduce->data), turn);
    } else if (const auto* gather = std::get_if<op::AllGather>(&operation)) {
      all_gather(group, floats(gather->part), floats(gather->whole), turn);
    } else if (const auto* scatter = std::get_if<op::ReduceScatter>(&operation)) {
      reduce_scatter(group, floats(scatter->whole), floats(scatter->part), turn,
                     inboxes_.at(index_of(instruction.stream)));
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
        if (group) greet(group);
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
