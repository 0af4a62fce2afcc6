#include "worker/cuda/step_runner.hpp"

#include <nvtx3/nvToolsExt.h>

#include <cstring>

#include "common/program/order.hpp"

namespace parorch::cuda {
namespace {

constexpr std::string_view kOrdering = "ordering the streams";

class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
  ~NvtxRange() { nvtxRangePop(); }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

int* slots_in(const PinnedMemory& memory) {
  return static_cast<int*>(static_cast<void*>(memory.get()));
}

}  // namespace

int urgency_of(Stream stream) {
  constexpr std::array<int, kStreams> kUrgency = {2, 1, 0, 3, 3, 3, 3, 3, 3, 3, 3};
  return kUrgency.at(index_of(stream));
}

// A stream's slot holds twice the index of its last marked instruction, plus 1 while it is inside.
Marks::Marks() : slots_(allocate_pinned(sizeof(int) * kStreams)) {
  std::memset(slots_.get(), 0, sizeof(int) * kStreams);
}

void Marks::leave(Stream stream, int index, bool entered, cudaStream_t on) const {
  launch_mark(slots_in(slots_) + index_of(stream), 2 * index + (entered ? 1 : 0), on);
}

Position Marks::position() const {
  int waiting_in = -1;
  for (std::size_t stream = 0; stream < kStreams; ++stream) {
    const int mark = std::atomic_ref(slots_in(slots_)[stream]).load();
    if (seen_.at(stream).exchange(mark) != mark) ++ticks_;
    if (mark % 2 == 1 && (waiting_in < 0 || mark / 2 < waiting_in)) waiting_in = mark / 2;
  }
  return {ticks_, waiting_in};
}

StepRunner::StepRunner(const std::vector<Instruction>& step, Operations& operations,
                       const Marks& marks, const LaunchContext& context, bool one_at_a_time)
    : step_(step), operations_(operations), marks_(marks), context_(context), ends_(step.size()) {
  int last_communication = -1;
  for (const Instruction& instruction : step) {
    CudaStream& stream = side_streams_.at(index_of(instruction.stream));
    if (instruction.stream != Stream::main && !stream) {
      stream = make_stream(urgency_of(instruction.stream));
    }
    std::vector<int>& waits = waits_.emplace_back(instruction.after);
    if (one_at_a_time && group_of(instruction.op)) {
      if (last_communication >= 0) waits.push_back(last_communication);
      last_communication = static_cast<int>(waits_.size()) - 1;
    }
    for (const int earlier : waits) {
      if (!ends_[earlier]) ends_[earlier] = make_event();
    }
  }
  launched_first_ = launched_first(step, waits_);
}

int StepRunner::issue_first(std::span<const Instruction> instructions, cudaStream_t stream) {
  const Instruction& instruction = instructions[0];
  const NvtxRange range(describe(instruction));
  const std::optional<int> index = index_in(step_, instruction);
  const auto mark = [&](bool entered) {
    if (index) marks_.leave(instruction.stream, *index, entered, stream);
  };
  const bool communicates = group_of(instruction.op).has_value();
  if (communicates) mark(true);
  // Both kernels become ready together, and the priorities decide. Megatron sets
  // CUDA_DEVICE_MAX_CONNECTIONS=1 to the same end.
  if (index && launched_first_[*index]) check(cudaEventRecord(launching_.get(), stream), kOrdering);
  const int issued = operations_.issue(instructions, {context_.arena, context_.offsets, stream});
  // A mark for each microbatch keeps a long step without communication from looking stalled.
  const bool later_microbatch =
      std::holds_alternative<op::Embed>(instruction.op) && instruction.label.microbatch > 0;
  if (communicates || later_microbatch) mark(false);
  return issued;
}

void StepRunner::issue(StepKinds step_kinds, std::uint64_t* stamps) {
  for (std::size_t index = 0; index < step_.size();) {
    const Instruction& instruction = step_[index];
    cudaStream_t stream = context_.stream;
    if (instruction.stream != Stream::main) {
      stream = side_streams_.at(index_of(instruction.stream)).get();
      check(cudaEventRecord(fork_.get(), context_.stream), kOrdering);
      check(cudaStreamWaitEvent(stream, fork_.get()), kOrdering);
    }
    // An instruction that is left out still passes on the order of the communications.
    const bool runs = instruction.runs_on(step_kinds);
    for (const int earlier :
         std::span(waits_[index]).subspan(runs ? 0 : instruction.after.size())) {
      check(cudaStreamWaitEvent(stream, ends_[earlier].get()), kOrdering);
    }
    if (index > 0 && launched_first_[index - 1])
      check(cudaStreamWaitEvent(stream, launching_.get()), kOrdering);
    const bool stamped =
        runs && stamps != nullptr && !std::holds_alternative<op::Join>(instruction.op);
    if (stamped) launch_stamp(stamps + 2 * index, stream);
    const std::size_t next =
        index + (runs ? issue_first(std::span(step_).subspan(index), stream) : 1);
    if (stamped) launch_stamp(stamps + 2 * index + 1, stream);
    for (; index < next; ++index) {
      if (ends_[index]) check(cudaEventRecord(ends_[index].get(), stream), kOrdering);
    }
  }
}

Graph StepRunner::capture(StepKinds step_kinds, std::uint64_t* stamps) {
  constexpr std::string_view kDoing = "capturing the step (--graph=false does without)";
  // Relaxed, since the libraries may load kernels and connect while they are being captured.
  check(cudaStreamBeginCapture(context_.stream, cudaStreamCaptureModeRelaxed), kDoing);
  issue(step_kinds, stamps);
  cudaGraph_t raw = nullptr;
  check(cudaStreamEndCapture(context_.stream, &raw), kDoing);
  const Owned<cudaGraph_t, cudaGraphDestroy> captured(raw);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph, raw, cudaGraphInstantiateFlagUseNodePriority),
        kDoing);
  // No cudaGraphUpload: driver 580 crashes in it on the edges that NCCL's launch order adds.
  return Graph(graph);
}

void StepRunner::issue_in_order(std::span<const Instruction> instructions) {
  while (!instructions.empty()) {
    instructions = instructions.subspan(issue_first(instructions, context_.stream));
  }
}

}  // namespace parorch::cuda
