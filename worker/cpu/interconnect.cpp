#include "worker/cpu/interconnect.hpp"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/gather.h>
#include <gloo/reduce.h>
#include <gloo/scatter.h>
#include <gloo/types.h>
#include <sched.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "worker/cpu/gloo.hpp"
#include "worker/cpu/kernels/blas.hpp"
#include "worker/cpu/network.hpp"
#include "worker/host/arena.hpp"

namespace parorch::cpu {
namespace {

using comm::Collective;
using comm::Reduction;

/// out = a ∘ b. An average is summed here, and divided afterwards.
template <class T>
void combine(Reduction reduction, T* out, const T* a, const T* b, std::size_t count) {
  const auto each = [&](auto operation) {
    for (std::size_t i = 0; i < count; ++i) out[i] = static_cast<T>(operation(a[i], b[i]));
  };
  switch (reduction) {
    case Reduction::prod:
      return each(std::multiplies());
    case Reduction::max:
      return each([](T x, T y) { return x < y ? y : x; });
    case Reduction::min:
      return each([](T x, T y) { return y < x ? y : x; });
    case Reduction::sum:
    case Reduction::avg:
      return each(std::plus());
  }
}

/// Host memory that only grows.
class Room {
 public:
  std::uint8_t* at_least(std::int64_t bytes) {
    if (!arena_ || bytes > bytes_) {
      bytes_ = std::max<std::int64_t>(bytes, 1);
      arena_.reset();
      arena_ = std::make_unique<Arena>(bytes_);
      arena_->fill(bytes_, [] {});
    }
    return reinterpret_cast<std::uint8_t*>(arena_->data());
  }

 private:
  std::unique_ptr<Arena> arena_;
  std::int64_t bytes_ = 0;
};

/// `index` counts the cores that this process may use.
void keep_to_core(int index) {
  cpu_set_t usable{};
  sched_getaffinity(0, sizeof usable, &usable);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &usable) || index-- != 0) continue;
    cpu_set_t one{};
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
  }
}

class GlooInterconnect final : public Interconnect {
 public:
  explicit GlooInterconnect(const InterconnectOptions& options) : rank_(options.rank) {
    if (options.device >= 0) keep_to_core(options.device);
    never_preempt_on_waking();
    guarded([&] { device_ = open_device(choose_interface(options.nodes)); });
  }

  int open(const std::string& name, const comm::Ranks& members, Rendezvous& rendezvous) override {
    guarded([&] { groups_.push_back(open_context(device_, name, members, rank_, rendezvous)); });
    return static_cast<int>(groups_.size()) - 1;
  }

  void reserve(std::int64_t input_bytes, std::int64_t output_bytes) override {
    input_ = input_room_.at_least(input_bytes);
    output_ = output_room_.at_least(output_bytes);
  }

  void write_input(std::int64_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(input_ + offset, bytes.data(), bytes.size());
  }

  void read_output(std::int64_t offset, std::span<std::byte> bytes) override {
    std::memcpy(bytes.data(), output_ + offset, bytes.size());
  }

  void spoil_output(std::int64_t offset, std::int64_t bytes) override {
    std::memset(output_ + offset, 0xff, bytes);
  }

  void queue(const Call& call) override {
    const Context& group = groups_.at(call.group);
    guarded([&] {
      if (!reduces(call.collective)) return move(group, call, call.part * size_of(call.element));
      with_type(call.element, [&](auto zero) { reduce<decltype(zero)>(group, call); });
    });
  }

  double time_us(const Call& call, bool matmul) override {
    std::jthread beside;
    if (matmul) {
      constexpr std::int64_t kSide = 512;
      matrices_.resize(2 * kSide * kSide, 1);
      beside = std::jthread([this] {
        const Matrix factor{matrices_.data(), kSide};
        gemm(kSide, kSide, kSide, 1, factor, factor, 0, &matrices_[kSide * kSide], kSide);
      });
    }
    const auto start = std::chrono::steady_clock::now();
    queue(call);
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    return took.count();
  }

  void report(Json& /*figures*/) override {}

 private:
  void all_to_all(const Context& group, std::uint8_t* output, std::size_t part_bytes) {
    gloo::AlltoallOptions options(group);
    options.setInput(input_, part_bytes * group->size);
    options.setOutput(output, part_bytes * group->size);
    gloo::alltoall(options);
  }

  void send_and_receive(const Context& group, const Call& call, std::size_t bytes) {
    if (call.to == group->rank) {
      std::memcpy(output_, input_, bytes);
      return;
    }
    const auto slot = gloo::Slot::build(kMessageSlots, 0);
    const auto incoming = group->createUnboundBuffer(output_, bytes);
    const auto outgoing = group->createUnboundBuffer(input_, bytes);
    incoming->recv(call.from, slot);
    outgoing->send(call.to, slot);
    incoming->waitRecv();
    outgoing->waitSend();
  }

  void move(const Context& group, const Call& call, std::size_t bytes) {
    const bool is_root = group->rank == 0;
    if (call.collective == Collective::allgather) {
      gloo::AllgatherOptions options(group);
      options.setInput(input_, bytes);
      options.setOutput(output_, bytes * group->size);
      gloo::allgather(options);
    } else if (call.collective == Collective::broadcast) {
      gloo::BroadcastOptions options(group);
      options.setRoot(0);
      if (is_root) options.setInput(input_, bytes);
      options.setOutput(output_, bytes);
      gloo::broadcast(options);
    } else if (call.collective == Collective::gather) {
      gloo::GatherOptions options(group);
      options.setRoot(0);
      options.setInput(input_, bytes);
      if (is_root) options.setOutput(output_, bytes * group->size);
      gloo::gather(options);
    } else if (call.collective == Collective::scatter) {
      gloo::ScatterOptions options(group);
      options.setRoot(0);
      std::vector<std::uint8_t*> parts;
      for (int rank = 0; rank < group->size; ++rank) parts.push_back(input_ + rank * bytes);
      if (is_root) options.setInputs(parts, bytes);
      options.setOutput(output_, bytes);
      gloo::scatter(options);
    } else if (call.collective == Collective::barrier) {
      gloo::BarrierOptions options(group);
      gloo::barrier(options);
    } else if (call.collective == Collective::sendrecv) {
      send_and_receive(group, call, bytes);
    } else {
      all_to_all(group, output_, bytes);
    }
  }

  template <class T>
  void reduce(const Context& group, const Call& call) {
    const auto count = static_cast<std::size_t>(call.part);
    T* const output = reinterpret_cast<T*>(output_);
    const auto function = [&](void* out, const void* a, const void* b, std::size_t length) {
      combine(call.reduction, static_cast<T*>(out), static_cast<const T*>(a),
              static_cast<const T*>(b), length);
    };
    const auto describe = [&](auto& options) {
      options.setInput(reinterpret_cast<T*>(input_), count);
      options.setOutput(output, count);
      options.setReduceFunction(function);
    };
    if (call.collective == Collective::allreduce) {
      gloo::AllreduceOptions options(group);
      describe(options);
      gloo::allreduce(options);
    } else if (call.collective == Collective::reduce) {
      gloo::ReduceOptions options(group);
      describe(options);
      options.setRoot(0);
      gloo::reduce(options);
    } else {
      // Gloo's own reduce-scatter shrinks the sockets' buffers, and so slows all that follows.
      const std::size_t bytes = count * sizeof(T);
      std::uint8_t* parts = inbox_.at_least(static_cast<std::int64_t>(bytes) * group->size);
      all_to_all(group, parts, bytes);
      std::memcpy(output_, parts, bytes);
      for (int rank = 1; rank < group->size; ++rank)
        function(output, output, parts + rank * bytes, count);
    }
    if (call.reduction != Reduction::avg) return;
    for (T& value : std::span(output, count)) value = static_cast<T>(value / group->size);
  }

  int rank_;
  Device device_;
  std::vector<Context> groups_;
  Room input_room_, output_room_, inbox_;
  std::uint8_t* input_ = nullptr;
  std::uint8_t* output_ = nullptr;
  std::vector<float> matrices_;
};

}  // namespace

std::unique_ptr<Interconnect> make_interconnect(const InterconnectOptions& options) {
  return std::make_unique<GlooInterconnect>(options);
}

}  // namespace parorch::cpu
