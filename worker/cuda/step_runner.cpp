#include "worker/cuda/step_runner.hpp"

#include <nvtx3/nvToolsExt.h>

#include <cstring>

namespace parorch::cuda {
namespace {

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
  constexpr std::array<int, kStreams> kUrgency = {2, 1, 0, 3, 3};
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
                       const Marks& marks, const Site& site)
    : step_(step), operations_(operations), marks_(marks), site_(site), ends_(step.size()) {
  for (const Instruction& instruction : step) {
    CudaStream& stream = side_streams_.at(index_of(instruction.stream));
    if (instruction.stream != Stream::main && !stream) {
      stream = make_stream(urgency_of(instruction.stream));
    }
    for (const int earlier : instruction.after) {
      if (!ends_[earlier]) ends_[earlier] = make_event();
    }
  }
}

void StepRunner::issue_one(int index, cudaStream_t stream) {
  const Instruction& instruction = step_[index];
  const NvtxRange range(describe(instruction));
  const bool communicates = group_of(instruction.op).has_value();
  if (communicates) marks_.leave(instruction.stream, index, true, stream);
  operations_.issue(instruction, {site_.arena, site_.offsets, stream});
  // A mark for each microbatch keeps a long step without communication from looking stalled.
  const bool later_microbatch =
      std::holds_alternative<op::Embed>(instruction.op) && instruction.label.microbatch > 0;
  if (communicates || later_microbatch) marks_.leave(instruction.stream, index, false, stream);
}

void StepRunner::issue(std::uint64_t* stamps) {
  constexpr std::string_view kDoing = "ordering the streams";
  for (int index = 0; index < std::ssize(step_); ++index) {
    const Instruction& instruction = step_[index];
    cudaStream_t stream = site_.stream;
    if (instruction.stream != Stream::main) {
      stream = side_streams_.at(index_of(instruction.stream)).get();
      check(cudaEventRecord(fork_.get(), site_.stream), kDoing);
      check(cudaStreamWaitEvent(stream, fork_.get()), kDoing);
    }
    for (const int earlier : instruction.after) {
      check(cudaStreamWaitEvent(stream, ends_[earlier].get()), kDoing);
    }
    if (stamps != nullptr) launch_stamp(stamps++, stream);
    issue_one(index, stream);
    if (stamps != nullptr) launch_stamp(stamps++, stream);
    if (ends_[index]) check(cudaEventRecord(ends_[index].get(), stream), kDoing);
  }
}

Graph StepRunner::capture(std::uint64_t* stamps) {
  constexpr std::string_view kDoing = "capturing the step (--graph=false does without)";
  // Relaxed, since the libraries may load kernels and connect while they are being captured.
  check(cudaStreamBeginCapture(site_.stream, cudaStreamCaptureModeRelaxed), kDoing);
  issue(stamps);
  cudaGraph_t raw = nullptr;
  check(cudaStreamEndCapture(site_.stream, &raw), kDoing);
  const Owned<cudaGraph_t, cudaGraphDestroy> captured(raw);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph, raw, cudaGraphInstantiateFlagUseNodePriority),
        kDoing);
  Graph owned(graph);
  check(cudaGraphUpload(graph, site_.stream), kDoing);
  return owned;
}

void StepRunner::issue_in_order(std::span<const Instruction> instructions) {
  for (const Instruction& instruction : instructions) {
    if (const auto index = index_in(step_, instruction)) {
      issue_one(*index, site_.stream);
    } else {
      operations_.issue(instruction, site_);
    }
  }
}

}  // namespace parorch::cuda
