#include "worker/cuda/backend.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "worker/cuda/devices.hpp"
#include "worker/cuda/interconnect.hpp"
#include "worker/cuda/step_runner.hpp"
#include "worker/cuda/telemetry.hpp"

namespace parorch::cuda {
namespace {

/// What a rank takes after its arena: workspaces, the kernels that load on first use, the graph.
constexpr std::int64_t kLateBytes = 300'000'000;

/// Selects the rank's device, and returns how many of the node's ranks use it.
int select_device(const BackendOptions& options) {
  int devices = 0;
  check(cudaGetDeviceCount(&devices), "looking for GPUs");
  const int device = options.local_rank % devices;
  check(cudaSetDevice(device), "opening the GPU");
  return static_cast<int>(ceil_div(options.local_ranks - device, devices));
}

/// An instruction without stamps gets an empty span.
std::vector<Span> spans_of(const std::vector<std::uint64_t>& clock_ns) {
  const std::uint64_t first =
      std::ranges::min(clock_ns, {}, [](std::uint64_t ns) { return std::pair(ns == 0, ns); });
  const auto ms = [&](std::uint64_t ns) {
    return ns == 0 ? 0 : static_cast<double>(ns - first) / 1e6;
  };
  std::vector<Span> spans(clock_ns.size() / 2);
  for (std::size_t i = 0; i < spans.size(); ++i)
    spans[i] = {ms(clock_ns[2 * i]), ms(clock_ns[2 * i + 1])};
  return spans;
}

/// One queued step's input and output, in pinned memory.
struct Slot {
  struct Scalars {
    op::Schedule schedule;
    std::array<float, 2> totals;
  };
  PinnedMemory scalar_memory = allocate_pinned(sizeof(Scalars));
  PinnedMemory tokens;
  Event start = make_event(true);
  Event end = make_event(true);

  [[nodiscard]] Scalars& scalars() const {
    return *static_cast<Scalars*>(static_cast<void*>(scalar_memory.get()));
  }
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : use_graph_(options.graph),
        threads_(options.threads),
        sharers_(select_device(options)),
        operations_(communicators_, sharers_ == 1, options.keep_gradients) {}

  MemoryPool memory() override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
    const auto used = static_cast<std::int64_t>(total - free);
    const cudaDeviceProp device = device_properties();
    return {.id = uuid_of(device),
            .name = device.name,
            .free_bytes = static_cast<std::int64_t>(free),
            .total_bytes = static_cast<std::int64_t>(total),
            .reserve_bytes = kLateBytes,
            .context_bytes = telemetry_.own_memory_bytes().value_or(used / sharers_) + kLateBytes};
  }

  [[nodiscard]] Position position() const override { return marks_.position(); }

  void connect(const Program& program, Rendezvous& rendezvous) override {
    rendezvous_ = &rendezvous;
    // Some ranks may share a GPU while others do not, and all must run the same steps.
    always_stamped_ = rendezvous.any("whether a GPU is shared", sharers_ > 1);
    communicators_.connect(program, rendezvous, [this] { marks_.tick(); });
    if (communicators_.count() == 0) return;
    const DeviceMemory scratch = allocate_device(Communicators::kExerciseBytes);
    check(cudaMemsetAsync(scratch.get(), 0, Communicators::kExerciseBytes, main_.get()),
          "connecting");
    communicators_.exercise(program, scratch.get(), main_.get());
    drain();
  }

  void allocate(const Program& program, const MemoryPlan& plan) override {
    program_ = &program;
    arena_bytes_ = plan.arena_bytes;
    expected_bytes_ = memory().context_bytes + arena_bytes_;
    arena_ = allocate_device(plan.arena_bytes);
    context_ = {arena_.get(), plan.offsets.data(), main_.get()};
    if (plan.host_bytes > 0) {
      operations_.use(offloading_.emplace(plan, threads_, communicators_.count() > 0,
                                          [this] { marks_.tick(); }));
    }
    // NCCL needs a collective to be captured on all of its ranks, or on none.
    if (rendezvous_->any("whether memory is unpinned", offloading_ && !offloading_->pinned()))
      use_graph_ = false;
    for (Slot& slot : slots_) slot.tokens = allocate_pinned(program.tokens.bytes());
    stamps_ = allocate_device(stamp_bytes());
    check(cudaMemsetAsync(stamps_.get(), 0, stamp_bytes(), main_.get()), "zeroing the clocks");
    operations_.prepare(program.step, context_, [this] { marks_.tick(); });
    runner_.emplace(program.step, operations_, marks_, context_, communicators_.needs_ordering());
    check(cudaMemsetAsync(arena_.get(), 0, plan.persistent_bytes, main_.get()),
          "zeroing the arena");
    drain();
  }

  void write(const Tensor& tensor, const void* host) override {
    if (void* target = settled_on_host(tensor)) {
      std::memcpy(target, host, tensor.bytes());
      return;
    }
    copy(context_.at(tensor), host, tensor.bytes());
    check(cudaStreamSynchronize(main_.get()), "writing a tensor");
  }

  void read(const Tensor& tensor, void* host) override {
    if (const void* source = settled_on_host(tensor)) {
      std::memcpy(host, source, tensor.bytes());
      return;
    }
    copy(host, context_.at(tensor), tensor.bytes());
    check(cudaStreamSynchronize(main_.get()), "reading a tensor");
  }

  void run(std::span<const Instruction> instructions) override {
    if (offloading_) offloading_->drain();
    runner_->issue_in_order(instructions);
    drain();
  }

  void launch(const StepInput& input) override {
    // The first step runs without a graph, so that NCCL makes its remaining connections outside
    // one.
    Graph& graph = graphs_[input.step_kinds];
    if (use_graph_ && launched_ > 0 && !graph) {
      drain();
      graph = runner_->capture(input.step_kinds, usual_stamps());
    }
    queue_step(input, graph, usual_stamps());
  }

  StepResult collect() override {
    const Slot& slot = slots_.at(collected_++ % slots_.size());
    wait_for(slot.end);
    if (collected_ > 1 && launched_ > collected_) telemetry_.sample();
    return {slot.scalars().totals[0], slot.scalars().totals[1], elapsed_ms(slot.start, slot.end)};
  }

  std::vector<Span> time_step(const StepInput& input) override {
    if (usual_stamps() == nullptr || !steps_are_alike(*program_)) {
      check(cudaMemsetAsync(stamps(), 0, stamp_bytes(), main_.get()), "zeroing the clocks");
      const Graph stamped = use_graph_ ? runner_->capture(input.step_kinds, stamps()) : nullptr;
      // The second run counts: the first lines the ranks up and hides the launch, as in training.
      for (int i = 0; i < 2; ++i) queue_step(input, stamped, stamps());
      for (int i = 0; i < 2; ++i) collect();
    }
    std::vector<std::uint64_t> clock(2 * program_->step.size());
    copy(clock.data(), stamps(), stamp_bytes());
    drain();
    return spans_of(clock);
  }

  void exhaust_memory() override { allocate_device(memory().total_bytes); }

  void break_connections() override { communicators_.send_nowhere(main_.get()); }

  void report(Json& figures) override {
    const MemoryPool pool = memory();
    figures["peak_bytes"] = arena_bytes_ + operations_.workspace_bytes();
    figures["device_bytes"] = telemetry_.own_memory_bytes().value_or(
        sharers_ == 1 ? pool.total_bytes - pool.free_bytes : expected_bytes_);
    figures["attention"] = operations_.attention().names();
    figures["machine"] = describe_libraries(telemetry_);
    figures["telemetry"] = telemetry_.figures();
    figures["notes"] = notes();
    if (offloading_) offloading_->report(figures);
  }

 private:
  [[nodiscard]] std::vector<std::string> notes() const {
    std::vector<std::string> notes = telemetry_.warnings();
    std::ranges::copy(operations_.notes(), std::back_inserter(notes));
    if (std::string note = communicators_.ordering_note(use_graph_); !note.empty())
      notes.push_back(std::move(note));
    return notes;
  }

  [[nodiscard]] std::int64_t stamp_bytes() const {
    return 2 * std::ssize(program_->step) * std::int64_t{sizeof(std::uint64_t)};
  }
  [[nodiscard]] std::uint64_t* stamps() const {
    return static_cast<std::uint64_t*>(static_cast<void*>(stamps_.get()));
  }
  /// On a shared GPU, clocks in every step cost nothing beside the time slices; more steps would.
  [[nodiscard]] std::uint64_t* usual_stamps() const { return always_stamped_ ? stamps() : nullptr; }

  /// Null for a tensor of the device. CUDA would refuse to copy a range that is partly pinned.
  void* settled_on_host(const Tensor& tensor) {
    if (!offloading_) return nullptr;
    offloading_->drain();
    return offloading_->on_host(tensor);
  }

  void copy(void* target, const void* source, std::int64_t bytes) {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, main_.get()), "copying");
  }

  /// The step's time includes copying its tokens in and its totals out.
  void queue_step(const StepInput& input, const Graph& graph, std::uint64_t* stamps) {
    const Slot& slot = slots_.at(launched_++ % slots_.size());
    std::memcpy(slot.tokens.get(), input.tokens.data(), program_->tokens.bytes());
    slot.scalars().schedule = input.schedule;
    check(cudaEventRecord(slot.start.get(), main_.get()), "starting a step");
    copy(context_.at(program_->tokens), slot.tokens.get(), program_->tokens.bytes());
    copy(context_.at(program_->schedule), &slot.scalars().schedule, program_->schedule.bytes());
    if (graph) {
      check(cudaGraphLaunch(graph.get(), main_.get()), "starting a step");
    } else {
      runner_->issue(input.step_kinds, stamps);
    }
    copy(slot.scalars().totals.data(), context_.at(program_->totals), program_->totals.bytes());
    check(cudaEventRecord(slot.end.get(), main_.get()), "starting a step");
  }

  /// It polls, because a stream whose peer has died never ends and only NCCL knows.
  void wait_for(const Event& event) {
    cudaError_t state = cudaErrorNotReady;
    while ((state = cudaEventQuery(event.get())) == cudaErrorNotReady) {
      communicators_.poll();
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    check(state, "running the step");
    marks_.tick();
  }

  void drain() {
    check(cudaEventRecord(drained_.get(), main_.get()), "waiting for the GPU");
    wait_for(drained_);
  }

  bool use_graph_;
  bool always_stamped_ = false;
  int threads_;
  int sharers_;  ///< First, since it selects the device on which the others are made.
  CudaStream main_ = make_stream(urgency_of(Stream::main));
  Event drained_ = make_event();
  Marks marks_;
  Telemetry telemetry_;
  Communicators communicators_;
  Operations operations_;
  Rendezvous* rendezvous_ = nullptr;
  const Program* program_ = nullptr;
  DeviceMemory arena_;
  DeviceMemory stamps_;
  std::int64_t arena_bytes_ = 0;
  std::int64_t expected_bytes_ = 0;
  LaunchContext context_;
  std::optional<Offloading> offloading_;
  std::optional<StepRunner> runner_;
  std::map<StepKinds, Graph> graphs_;
  std::array<Slot, 2> slots_;
  std::size_t launched_ = 0;
  std::size_t collected_ = 0;
};

}  // namespace

BackendFactory backend_factory() {
  return {describe_devices,
          [](const BackendOptions& options) -> std::unique_ptr<Backend> {
            return std::make_unique<CudaBackend>(options);
          },
          make_interconnect};
}

}  // namespace parorch::cuda
