#include "worker/cpu/backend.hpp"

#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <nlohmann/json.hpp>

#include "worker/cpu/communicator.hpp"
#include "worker/cpu/interconnect.hpp"
#include "worker/cpu/kernels/blas.hpp"
#include "worker/cpu/streams.hpp"
#include "worker/host/arena.hpp"
#include "worker/host/host_memory.hpp"
#include "worker/host/host_side.hpp"

namespace parorch::cpu {
namespace {

// Beside the arena: sockets and staging for a rank, and OpenBLAS's packing space for each thread.
constexpr std::int64_t kRankReserveBytes = 32'000'000;
constexpr std::int64_t kThreadReserveBytes = 32'000'000;

Json versions() { return {{"openblas", blas_version()}, {"gloo", gloo_version()}}; }

/// Each collective's place among those of its group, on which the group's ranks agree.
std::vector<std::uint32_t> number_collectives(const std::vector<Instruction>& step) {
  std::array<std::uint32_t, kGroups> counts{};
  std::vector<std::uint32_t> turns;
  for (const Instruction& instruction : step) {
    const std::optional<Group> group = group_of(instruction.op);
    const bool message = std::holds_alternative<op::Send>(instruction.op) ||
                         std::holds_alternative<op::Receive>(instruction.op);
    turns.push_back(group && !message ? ++counts.at(static_cast<std::size_t>(*group)) : 0);
  }
  return turns;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options) : options_(options) {}

  MemoryPool memory() override {
    const HostMemory host = host_memory();
    return {.id = "host",
            .name = host.cgroup ? "host's cgroup" : "host",
            .free_bytes = host.free_bytes,
            .total_bytes = host.total_bytes,
            .reserve_bytes = kRankReserveBytes + options_.threads * kThreadReserveBytes};
  }

  [[nodiscard]] Position position() const override {
    const int own = blocked_in_;
    return {ticks_, own < 0 && allocated_ ? streams_->waiting_in() : own};
  }

  void connect(const Program& program, Rendezvous& rendezvous) override {
    communicator_.connect(program, rendezvous, options_.nodes);
  }

  void allocate(const Program& program, const MemoryPlan& plan) override {
    program_ = &program;
    arena_bytes_ = plan.arena_bytes;
    arena_ = std::make_unique<Arena>(plan.arena_bytes);
    arena_->fill(plan.persistent_bytes, [this] { ++ticks_; });
    if (plan.host_bytes > 0) host_.emplace(plan, options_.threads, [this] { ++ticks_; });
    address_ = [this, &plan](const Tensor& tensor) -> void* {
      return plan.on_host(tensor) ? host_->address(tensor)
                                  : arena_->data() + plan.offset_of(tensor);
    };
    turns_ = number_collectives(program.step);
    streams_ = std::make_unique<Streams>(program.step, [this](int index) {
      const Instruction& instruction = program_->step[index];
      const double start_ms = step_ms();
      perform(instruction, index, instruction.stream == Stream::main);
      spans_[index] = {start_ms, step_ms()};
    });
    allocated_ = true;
  }

  void write(const Tensor& tensor, const void* host) override {
    if (host_) host_->drain();
    std::memcpy(address_(tensor), host, tensor.bytes());
  }

  void read(const Tensor& tensor, void* host) override {
    if (host_) host_->drain();
    std::memcpy(host, address_(tensor), tensor.bytes());
  }

  void run(std::span<const Instruction> instructions) override {
    if (host_) host_->drain();
    for (const Instruction& instruction : instructions) {
      perform(instruction, index_in(program_->step, instruction).value_or(-1), true);
    }
  }

  // The processor that would queue a step is the one that runs it, so the work waits for collect.
  void launch(const StepInput& input) override { queued_.push_back(input); }

  StepResult collect() override {
    step_start_ = std::chrono::steady_clock::now();
    const StepInput input = std::move(queued_.front());
    queued_.pop_front();
    if (const Tensor& tokens = program_->tokens)
      std::memcpy(address_(tokens), input.tokens.data(), tokens.bytes());
    std::memcpy(address_(program_->schedule), &input.schedule, sizeof input.schedule);
    spans_.assign(program_->step.size(), {});
    streams_->run_step(input.step_kinds);
    const auto* totals = static_cast<const float*>(address_(program_->totals));
    return {totals[0], totals[1], step_ms()};
  }

  // Reading the clock costs nothing here, so the last step's times serve where steps are alike.
  std::vector<Span> time_step(const StepInput& input) override {
    if (steps_are_alike(*program_)) return spans_;
    launch(input);
    collect();
    return spans_;
  }

  // More than any processor can address, so that it fails however the kernel overcommits.
  void exhaust_memory() override { const Arena vast(std::int64_t{1} << 60U); }

  void break_connections() override { communicator_.break_connections(); }

  void report(Json& figures) override {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    figures["peak_bytes"] = arena_bytes_;
    figures["device_bytes"] = std::int64_t{usage.ru_maxrss} * 1024;
    figures["attention"] = "openblas";
    figures["machine"] = {{"versions", versions()}, {"blas_core", blas_core()}};
    if (host_) host_->report(figures);
  }

 private:
  [[nodiscard]] double step_ms() const {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - step_start_)
        .count();
  }

  /// `index` is the instruction's in the step, or -1. With `blocking`, the rank does nothing else.
  void perform(const Instruction& instruction, int index, bool blocking) {
    if (group_of(instruction.op)) {
      if (blocking) blocked_in_ = index;
      communicator_.run(instruction, index < 0 ? 0 : turns_[index], address_);
      if (blocking) blocked_in_ = -1;
    } else if (const auto* copy = std::get_if<op::Copy>(&instruction.op)) {
      std::memcpy(address_(copy->to), address_(copy->from), copy->to.bytes());
    } else if (is_offloaded(instruction.op)) {
      host_->perform(instruction.op);
    } else {
      // The offload streams have threads of their own, and the kernels' threads are the caller's.
      const bool aside = instruction.stream >= Stream::download;
      execute(instruction.op, address_, aside ? 1 : options_.threads);
    }
    ++ticks_;
  }

  BackendOptions options_;
  Communicator communicator_;
  const Program* program_ = nullptr;
  std::int64_t arena_bytes_ = 0;
  std::unique_ptr<Arena> arena_;
  Address address_;
  std::vector<std::uint32_t> turns_;
  std::deque<StepInput> queued_;
  std::chrono::steady_clock::time_point step_start_;
  std::vector<Span> spans_;
  std::atomic<std::int64_t> ticks_ = 0;
  std::atomic<int> blocked_in_ = -1;
  std::atomic<bool> allocated_ = false;
  std::optional<HostSide> host_;
  std::unique_ptr<Streams> streams_;
};

}  // namespace

BackendFactory backend_factory() {
  return {.describe =
              [] {
                return Json{{"devices", Json::array()}, {"versions", versions()}};
              },
          .create = [](const BackendOptions& options) -> std::unique_ptr<Backend> {
            return std::make_unique<CpuBackend>(options);
          },
          .create_interconnect = make_interconnect};
}

}  // namespace parorch::cpu
