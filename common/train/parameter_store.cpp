#include "common/train/parameter_store.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace parorch {
namespace {

Tensor cut_out(const Tensor& whole, const Bucket::Entry& entry) {
  return whole.slice(entry.offset, entry.parameter.count);
}

}  // namespace

ParameterStore::ParameterStore(Builder& builder, const Config& config, const Mesh& mesh,
                               std::vector<Bucket> buckets)
    : builder_(builder), config_(config), mesh_(mesh), optimizer_(builder, config, mesh) {
  for (Bucket& bucket : buckets) allocate(std::move(bucket));
}

void ParameterStore::allocate(Bucket bucket) {
  for (std::size_t entry = 0; entry < bucket.entries.size(); ++entry) {
    const Parameter& parameter = bucket.entries[entry].parameter;
    places_[{parameter.layer, parameter.role, parameter.adapter}] = {states_.size(), entry};
  }
  units_.resize(std::max<std::size_t>(units_.size(), bucket.unit + 1));
  units_[bucket.unit].push_back(static_cast<int>(states_.size()));
  const Axis owners = mesh_.place_in(bucket.shard_group);
  const std::int64_t share = bucket.count / owners.size;
  State state{.stage = bucket.shard_group ? zero_stage(config_) : 0,
              .gathered = !bucket.shard_group,
              .written = std::vector<bool>(bucket.entries.size())};
  state.shard.window = {owners.index * share, (owners.index + 1) * share};
  // Returns the shard, which is part of `whole` unless the stage keeps only the shard.
  const auto keep = [&](MemoryKind kind, DType type, bool only_shard, Tensor& whole) {
    const std::int64_t count = only_shard ? share : bucket.count;
    const bool leaves = kind == MemoryKind::gradients && config_.offload != Offload::none;
    const Tensor kept =
        leaves ? builder_.temporary(type, count, kind) : builder_.persistent(kind, type, count);
    if (only_shard) return kept;
    whole = kept;
    return cut_out(whole, state.shard.window);
  };
  state.shard.weight = keep(MemoryKind::weights, bucket.type, state.stage >= 3, state.weights);
  if (!bucket.frozen)
    state.shard.grad =
        keep(MemoryKind::gradients, config_.grad_dtype, state.stage >= 2, state.grads);
  optimizer_.add(bucket, state.shard);
  state.bucket = std::move(bucket);
  states_.push_back(std::move(state));
}

int ParameterStore::unit_of(Role role, int layer) const {
  return states_[places_.at({layer, role, Adapter::none}).first].bucket.unit;
}

void ParameterStore::expect(int unit) {
  if (uses_.empty() || uses_.back() != unit) uses_.push_back(unit);
  for (const int bucket : units_[unit]) {
    State& state = states_[bucket];
    if (!state.bucket.frozen && !std::exchange(state.expected, true)) optimizer_.expect(bucket);
  }
}

void ParameterStore::acquire(int unit) {
  const int previous = next_use_ > 0 ? uses_[next_use_ - 1] : -1;
  if (unit == previous) return;
  if (uses_.at(next_use_++) != unit) throw std::logic_error("a bucket is used out of turn");
  const int next = next_use_ < uses_.size() ? uses_[next_use_] : -1;
  if (previous >= 0 && previous != next) release(previous);
  for (const int bucket : units_[unit]) optimizer_.before_use(bucket);
  gather(unit);
  if (next >= 0) gather(next);
}

void ParameterStore::gather(int unit) {
  for (const int bucket : units_[unit]) {
    State& state = states_[bucket];
    if (state.gathered) continue;
    if (!state.weights)
      state.weights = builder_.temporary(config_.dtype, state.bucket.count, MemoryKind::buffers);
    builder_.communicate(
        op::AllGather{*state.bucket.shard_group, state.shard.weight, state.weights});
    state.gathered = true;
  }
}

void ParameterStore::release(int unit) {
  for (const int bucket : units_[unit]) {
    if (states_[bucket].stage < 3) continue;
    states_[bucket].weights = {};
    states_[bucket].gathered = false;
  }
}

const Parameter* ParameterStore::parameter(Role role, int layer, Adapter adapter) const {
  const auto place = places_.find({layer, role, adapter});
  if (place == places_.end()) return nullptr;
  return &states_[place->second.first].bucket.entries[place->second.second].parameter;
}

bool ParameterStore::trains(Role role, int layer) const {
  const Parameter* found = parameter(role, layer);
  return found != nullptr && !found->frozen;
}

Tensor ParameterStore::weight(Role role, int layer, Adapter adapter) const {
  const auto place = places_.find({layer, role, adapter});
  if (place == places_.end()) return {};
  const State& state = states_[place->second.first];
  if (!state.gathered) throw std::logic_error("a weight is used before it is gathered");
  return cut_out(state.weights, state.bucket.entries[place->second.second]);
}

Gradient ParameterStore::gradient(Role role, int layer, Adapter adapter) {
  const auto [bucket, entry] = places_.at({layer, role, adapter});
  State& state = states_[bucket];
  if (std::ranges::count(state.written, true) == 0) open_gradients(state);
  const bool accumulate = state.written[entry];
  state.written[entry] = true;
  return {cut_out(state.grads, state.bucket.entries[entry]), accumulate};
}

void ParameterStore::multiply_into_gradient(op::Matmul matmul, Role role, int layer,
                                            Adapter adapter) {
  const Gradient target = gradient(role, layer, adapter);
  matmul.out = target.tensor;
  if (target.accumulate) matmul.addend = target.tensor;
  const auto update =
      adapter == Adapter::none ? take_final_update(target.tensor, role, layer) : std::nullopt;
  if (!update) {
    builder_.emit(matmul, Stream::gradient);
  } else if (config_.clip > 0) {
    builder_.emit_pair(matmul, op::SumSquares{update->grad, update->squares, update->counted},
                       Stream::gradient);
  } else {
    builder_.emit_pair(matmul, *update, Stream::gradient);
  }
}

void ParameterStore::multiply_into_gradient(op::GroupedMatmul matmul, Role role, int layer) {
  const Gradient target = gradient(role, layer);
  matmul.out = target.tensor;
  matmul.accumulate = target.accumulate;
  if (const auto update =
          config_.clip > 0 ? take_final_update(target.tensor, role, layer) : std::nullopt) {
    builder_.emit_pair(matmul, op::SumSquares{update->grad, update->squares, update->counted},
                       Stream::gradient);
  } else {
    builder_.emit(matmul, Stream::gradient);
  }
}

std::optional<op::AdamW> ParameterStore::take_final_update(const Tensor& target, Role role,
                                                           int layer) {
  const auto [bucket, entry] = places_.at({layer, role, Adapter::none});
  const State& state = states_[bucket];
  // Outside the blocks, a gradient has several contributions a microbatch.
  const bool final = layer != kNoLayer &&
                     state.bucket.entries[entry].parameter.region == Region::split_matrices &&
                     !state.bucket.is_reduced() && state.microbatches + 1 == config_.microbatches();
  if (!final || config_.offload != Offload::none) return std::nullopt;
  return optimizer_.take_update(bucket, {target.offset, target.offset + target.count});
}

void ParameterStore::open_gradients(State& state) {
  if (!state.grads)
    state.grads = builder_.temporary(config_.grad_dtype, state.bucket.count, MemoryKind::buffers);
  if (builder_.program().buffers[state.grads.buffer].persistent) return;
  const std::vector<Bucket::Entry>& entries = state.bucket.entries;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Range padding{entries[i].offset + entries[i].parameter.count,
                        i + 1 < entries.size() ? entries[i + 1].offset : state.bucket.count};
    if (padding.size() > 0) {
      builder_.emit(op::Zero{cut_out(state.grads, padding)}, Stream::gradient);
    }
  }
}

void ParameterStore::complete_gradients(State& state) {
  if (!state.grads) open_gradients(state);
  // One end of a pipeline has no gradient for what only the other end uses.
  for (std::size_t entry = 0; entry < state.written.size(); ++entry) {
    if (state.written[entry]) continue;
    builder_.emit(op::Zero{cut_out(state.grads, state.bucket.entries[entry])}, Stream::gradient);
  }
  state.written.assign(state.written.size(), false);
  // Each sequence-parallel rank saw only its own tokens pass the norms.
  const Range partial = state.bucket.regions(
      config_.sequence_parallel ? Region::replicated_vectors : Region::partial_vectors,
      Region::partial_matrices);
  if (config_.tp > 1 && partial.size() > 0)
    builder_.communicate(op::AllReduce{Group::tensor, cut_out(state.grads, partial)});
}

void ParameterStore::gradients_ready(int unit) {
  std::vector<Reduction> started;
  bool communicates = false;
  for (const int bucket : units_[unit]) {
    State& state = states_[bucket];
    if (state.bucket.frozen) continue;
    if (++state.microbatches < config_.microbatches() && state.stage < 2) continue;
    complete_gradients(state);
    started.push_back(reduce(bucket));
    communicates = communicates || state.bucket.is_reduced();
  }
  if (started.empty()) return;
  settle();
  in_flight_ = std::move(started);
  if (!communicates) settle();
}

ParameterStore::Reduction ParameterStore::reduce(int bucket) {
  State& state = states_[bucket];
  Reduction reduction{bucket, -1, {}, state.microbatches == config_.microbatches()};
  if (!state.bucket.shard_group) {
    if (const auto replicas = state.bucket.replica_group)
      builder_.communicate(op::AllReduce{*replicas, state.grads});
    return reduction;
  }
  const Group shards = *state.bucket.shard_group;
  if (state.stage == 1) {
    builder_.communicate(op::ReduceScatter{shards, state.grads, state.shard.grad});
  } else {
    if (state.microbatches > 1) reduction.addend = cut_out(state.grads, state.shard.window);
    const Tensor target = reduction.addend ? reduction.addend : state.shard.grad;
    reduction.instruction = builder_.communicate(op::ReduceScatter{shards, state.grads, target});
    state.grads = {};
  }
  return reduction;
}

void ParameterStore::settle() {
  for (const Reduction& reduction : std::exchange(in_flight_, {})) {
    const State& state = states_[reduction.bucket];
    builder_.join(reduction.instruction);
    if (reduction.addend) {
      builder_.emit(op::Add{.a = state.shard.grad, .b = reduction.addend, .out = state.shard.grad});
    }
    if (!reduction.last) continue;
    if (state.bucket.shard_group && state.bucket.replica_group)
      builder_.communicate(op::AllReduce{*state.bucket.replica_group, state.shard.grad});
    if (!state.bucket.tied_group) optimizer_.gradient_final(reduction.bucket);
  }
}

void ParameterStore::finish() {
  builder_.label = {Phase::update};
  settle();
  // Only now: the two ends of the pipeline meet after all its messages, so none is held up.
  for (int bucket = 0; bucket < static_cast<int>(states_.size()); ++bucket) {
    const std::optional<Group> tied = states_[bucket].bucket.tied_group;
    if (!tied) continue;
    builder_.communicate(op::AllReduce{*tied, states_[bucket].shard.grad});
    optimizer_.gradient_final(bucket);
  }
  optimizer_.finish();
}

}  // namespace parorch
