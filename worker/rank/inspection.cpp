#include "worker/rank/inspection.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/data/mapped_file.hpp"

namespace parorch {
namespace {

/// Reads the tensor a few megabytes at a time, shows each run to `visit(first, bytes)`, and returns
/// a hash of them all.
template <class Visit>
std::uint64_t scan(Rank& rank, const Tensor& tensor, Visit visit) {
  constexpr std::int64_t kChunk = 1 << 20;
  std::string bytes;
  std::uint64_t hash = 0;
  for (std::int64_t first = 0; first < tensor.count; first += kChunk) {
    const Tensor chunk = tensor.slice(first, std::min(kChunk, tensor.count - first));
    bytes.resize(chunk.bytes());
    rank.backend->read(chunk, bytes.data());
    visit(first, bytes);
    hash = random_bits(hash, std::hash<std::string>()(bytes));
    rank.heartbeat.tick();
  }
  return hash;
}

std::uint64_t hash_of(Rank& rank, const Tensor& tensor) {
  return scan(rank, tensor, [](std::int64_t /*first*/, const std::string& /*bytes*/) {});
}

void add_to_sketch(const ParameterSlice& slice, std::int64_t first, const std::string& bytes,
                   protocol::GradientSlice& digest) {
  const std::int64_t count = std::ssize(bytes) / size_of(slice.grad.type);
  for (std::int64_t i = 0; i < count;) {
    const std::int64_t end = std::min(count, i + slice.placement.run_from(first + i));
    for (std::int64_t index = slice.placement.whole_index(first + i); i < end; ++i, ++index) {
      const double value = slice.grad.type == DType::fp32
                               ? load<float>(&bytes[4 * i])
                               : join_float({load<std::uint16_t>(&bytes[2 * i]), 0});
      const std::uint64_t bits = random_bits(0, index);
      digest.sketch[bits % digest.sketch.size()] += (bits >> 63U) != 0 ? -value : value;
      digest.squares += value * value;
    }
  }
}

void digest_slice(Rank& rank, const ParameterSlice& slice, protocol::Digest& digest) {
  protocol::GradientSlice gradient{slice.name, slice.placement.whole_index(0), slice.grad.count};
  const std::uint64_t hash = scan(rank, slice.grad, [&](std::int64_t first, const auto& bytes) {
    add_to_sketch(slice, first, bytes, gradient);
  });
  const std::string part = std::to_string(gradient.first);
  digest.gradients.push_back(gradient);
  digest.fingerprints.push_back({"the gradient of " + slice.name, part, hash});
  digest.fingerprints.push_back(
      {slice.name, part, random_bits(hash_of(rank, slice.weight), hash_of(rank, slice.remainder))});
}

/// ZeRO-1 and ZeRO-2 keep copies of the other ranks' weights, which a step gathers before it
/// updates any. So a rank's own share before the step is what the others must have after it.
void digest_gathered(Rank& rank, bool own_share, protocol::Digest& digest) {
  int bucket = 0;
  for (const Instruction& instruction : rank.program.step) {
    const auto* gather = std::get_if<op::AllGather>(&instruction.op);
    if (gather == nullptr || (gather->group != Group::data && gather->group != Group::expert_data))
      continue;
    if (!rank.program.buffers[gather->whole.buffer].persistent) continue;
    const std::vector<int>& owners = rank.program.members(gather->group);
    for (std::int64_t i = 0; i < std::ssize(owners); ++i) {
      if ((owners[i] == rank.seat.rank) != own_share) continue;
      digest.fingerprints.push_back(
          {fmt::format("the weights gathered from rank {} (bucket {})", owners[i], bucket), "",
           hash_of(rank, gather->whole.part(i, std::ssize(owners)))});
    }
    ++bucket;
  }
}

}  // namespace

StepResult run_inspected_step(Rank& rank, const StepInput& input, protocol::Digest& digest) {
  digest_gathered(rank, true, digest);
  rank.backend->launch(input);
  const StepResult result = rank.backend->collect();
  rank.backend->run(rank.program.settle);
  digest_gathered(rank, false, digest);
  for (const ParameterSlice& slice : rank.program.slices) {
    if (!slice.frozen) digest_slice(rank, slice, digest);
  }
  return result;
}

}  // namespace parorch
