#include "worker/rank/weights.hpp"

#include "common/data/checkpoint.hpp"

namespace parorch {
namespace {

constexpr std::int64_t kWeightsAtOnce = 1 << 20;

}  // namespace

void write_masters(Backend& backend, const Tensor& weight, const Tensor& remainder,
                   const std::vector<float>& masters) {
  if (weight.type == DType::fp32) {
    backend.write(weight, masters.data());
    return;
  }
  std::vector<std::uint16_t> rounded(masters.size());
  std::vector<std::int16_t> remainders(masters.size());
  for (std::size_t i = 0; i < masters.size(); ++i) {
    const SplitFloat parts = split_float(masters[i]);
    rounded[i] = parts.bf16;
    remainders[i] = parts.remainder;
  }
  backend.write(weight, rounded.data());
  if (remainder) backend.write(remainder, remainders.data());
}

void read_masters(Backend& backend, const Tensor& weight, const Tensor& remainder,
                  std::vector<float>& masters) {
  if (weight.type == DType::fp32) {
    backend.read(weight, masters.data());
    return;
  }
  std::vector<std::uint16_t> rounded(masters.size());
  std::vector<std::int16_t> remainders(masters.size());
  backend.read(weight, rounded.data());
  if (remainder) backend.read(remainder, remainders.data());
  for (std::size_t i = 0; i < masters.size(); ++i)
    masters[i] = join_float({rounded[i], remainders[i]});
}

void load_constants(Rank& rank) {
  for (const Constant& constant : rank.program.constants) {
    write_masters(*rank.backend, constant.tensor, {}, constant.values);
  }
}

void load_weights(Rank& rank) {
  Backend& backend = *rank.backend;
  load_constants(rank);
  if (rank.model.weight_files.empty()) {
    backend.run(rank.program.initialize);
    backend.run(rank.program.publish);
    return;
  }
  const Checkpoint checkpoint(rank.model);
  std::vector<float> masters;
  for (const ParameterSlice& slice : rank.program.slices) {
    for (std::int64_t first = 0; first < slice.weight.count; first += kWeightsAtOnce) {
      const std::int64_t count = std::min(kWeightsAtOnce, slice.weight.count - first);
      masters.resize(count);
      checkpoint.read(slice, first, masters);
      write_masters(backend, slice.weight.slice(first, count), slice.remainder.slice(first, count),
                    masters);
      rank.heartbeat.tick();
    }
  }
  backend.run(rank.program.publish);
}

}  // namespace parorch
