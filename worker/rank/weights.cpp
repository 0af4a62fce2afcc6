#include "worker/rank/weights.hpp"

#include "common/data/checkpoint.hpp"

namespace parorch {
namespace {

constexpr std::int64_t kWeightsAtOnce = 1 << 20;

void load_constants(Rank& rank) {
  for (const Constant& constant : rank.program.constants) {
    write_masters(*rank.backend, constant.tensor, {}, constant.values());
  }
}

/// From the set's files if it has any, else random.
void load_weight_set(Rank& rank, WeightSet set, bool frozen) {
  const Program& program = rank.program;
  const auto is_wanted = [&](const ParameterSlice& slice) {
    return weight_set_of(slice) == set && slice.frozen == frozen;
  };
  if (std::ranges::none_of(program.slices, is_wanted)) return;
  if (files_of(rank.model, set).empty()) {
    std::vector<Instruction> draws;
    for (std::size_t i = 0; i < program.slices.size(); ++i) {
      if (is_wanted(program.slices[i])) draws.push_back(program.initialize.at(i));
    }
    rank.backend->run(draws);
    return;
  }
  const Checkpoint checkpoint(rank.model, set);
  std::vector<float> masters;
  for (const ParameterSlice& slice : program.slices) {
    if (!is_wanted(slice)) continue;
    for (std::int64_t first = 0; first < slice.weight.count; first += kWeightsAtOnce) {
      const std::int64_t count = std::min(kWeightsAtOnce, slice.weight.count - first);
      masters.resize(count);
      checkpoint.read(slice, first, masters);
      write_masters(*rank.backend, slice.weight.slice(first, count),
                    slice.remainder.slice(first, count), masters);
      rank.heartbeat.tick();
    }
  }
}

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

void load_untrained(Rank& rank) {
  load_constants(rank);
  load_weight_set(rank, WeightSet::base, /*frozen=*/true);
}

void load_weights(Rank& rank) {
  load_untrained(rank);
  load_weight_set(rank, rank.model.lora ? WeightSet::adapter : WeightSet::base, /*frozen=*/false);
  rank.backend->run(rank.program.publish);
}

}  // namespace parorch
