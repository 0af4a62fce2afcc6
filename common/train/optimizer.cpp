#include "common/train/optimizer.hpp"

#include <algorithm>
#include <utility>

#include "common/base/text.hpp"
#include "common/train/zenflow.hpp"

namespace parorch {
namespace {

/// The elements that this rank adds to the norm; between them the ranks count each weight once.
Range counted_elements(const Bucket& bucket, const Mesh& mesh) {
  if (bucket.tied_group && !mesh.first_stage()) return {};
  const Region first =
      mesh.tensor().index == 0 ? Region::replicated_vectors : Region::split_matrices;
  const Range range = bucket.regions(first, Region::split_vectors);
  const Axis shards = mesh.place_in(bucket.shard_group);
  const Axis replicas = mesh.place_in(bucket.replica_group);
  const std::int64_t share = bucket.count / shards.size / replicas.size;
  const std::int64_t own = (shards.index * replicas.size + replicas.index) * share;
  const std::int64_t begin = std::max(range.begin, own);
  return {begin, std::max(begin, std::min(range.end, own + share))};
}

}  // namespace

Optimizer::Optimizer(Builder& builder, const Config& config, const Mesh& mesh)
    : builder_(builder), config_(config), mesh_(mesh) {
  builder.program().schedule = builder.persistent(MemoryKind::buffers, DType::fp32, 3);
  builder.program().totals = builder.persistent(MemoryKind::buffers, DType::fp32, 2);
  if (config.offload == Offload::optimizer)
    offloader_ = std::make_unique<PlainOffload>(builder, config);
  if (config.offload == Offload::zenflow)
    offloader_ = std::make_unique<ZenFlow>(builder, config, mesh);
  if (defers_updates(config)) deferred_.emplace(builder);
}

void Optimizer::add(const Bucket& bucket, const Shard& shard) {
  if (bucket.frozen) {
    add_slices(bucket, shard);
    return;
  }
  const Range matrices =
      bucket.regions(Region::partial_matrices, Region::split_matrices).within(shard.window);
  const Range offloaded = offloader_ ? offloader_->add(bucket, shard, matrices) : Range{};
  const auto state = [&](DType type) {
    const std::int64_t count = shard.window.size() - offloaded.size();
    return count > 0 ? builder_.persistent(MemoryKind::optimizer_states, type, count) : Tensor{};
  };
  const op::AdamW whole{
      .grad = shard.grad,
      .schedule = builder_.program().schedule,
      .weight = shard.weight,
      .remainder = config_.dtype == DType::bf16 ? state(DType::int16) : Tensor{},
      .mean = state(DType::fp32),
      .square = state(DType::fp32),
      .decayed = matrices,
      .counted = counted_elements(bucket, mesh_).within(shard.window),
      .weight_decay = static_cast<float>(config_.weight_decay),
      .clip = static_cast<float>(config_.clip),
  };
  updates_.push_back({whole, offloaded});
  // Each parameter that is updated by itself, and each gap beside one, may round up once.
  most_squares_ +=
      ceil_div(shard.window.size(), op::kSquaresChunk) + 2 * std::ssize(bucket.entries);
  add_slices(bucket, shard);
}

void Optimizer::add_slices(const Bucket& bucket, const Shard& shard) {
  Program& program = builder_.program();
  for (const Bucket::Entry& entry : bucket.entries) {
    std::int64_t offset = entry.offset;
    for (const TensorShard& part : entry.parameter.shards) {
      const Range whole{offset, offset + part.count};
      offset = whole.end;
      const Range own = whole.within(shard.window);
      if (own.size() == 0) continue;
      const op::AdamW state = bucket.frozen ? op::AdamW{.weight = cut_out(shard.weight, own)}
                                            : update_of(static_cast<int>(updates_.size()) - 1, own);
      ParameterSlice slice{part.name,      part.rows,    part.transposed,
                           part.placement, state.weight, state.remainder,
                           state.grad,     state.mean,   state.square};
      slice.placement.first = shard.window.begin + own.begin - whole.begin;
      slice.frozen = bucket.frozen;
      slice.is_adapter = entry.parameter.adapter != Adapter::none;
      if (offloader_ && !bucket.frozen) offloader_->adopt(slice, own);
      const std::uint64_t key = random_bits(stable_hash(part.name), config_.seed);
      const op::Initialize values{slice.weight, slice.remainder, slice.placement,
                                  key,          part.mean,       part.deviation};
      program.initialize.push_back({slice.working ? Op(op::HostInitialize{values}) : Op(values)});
      program.slices.push_back(std::move(slice));
    }
  }
}

op::AdamW Optimizer::update_of(int bucket, Range elements) const {
  op::AdamW update = updates_[bucket].whole;
  const Range offloaded = updates_[bucket].offloaded;
  const std::int64_t skipped = elements.begin >= offloaded.end ? offloaded.size() : 0;
  for (Tensor* tensor : {&update.grad, &update.weight})
    *tensor = tensor->slice(elements.begin, elements.size());
  for (Tensor* tensor : {&update.remainder, &update.mean, &update.square})
    *tensor = tensor->slice(elements.begin - skipped, elements.size());
  update.decayed = update.decayed.within(elements);
  update.counted = update.counted.within(elements);
  return update;
}

op::AdamW Optimizer::clipped_update_of(int bucket, Range elements) const {
  op::AdamW update = update_of(bucket, elements);
  update.total_squares = builder_.program().totals.slice(1, 1);
  return update;
}

void Optimizer::expect(int bucket) {
  if (deferred_)
    deferred_->add(bucket, clipped_update_of(bucket, {0, updates_[bucket].whole.grad.count}));
}

void Optimizer::before_use(int bucket) {
  if (deferred_) deferred_->complete(bucket);
}

std::optional<op::AdamW> Optimizer::update_beside(const op::Matmul& matmul) {
  return deferred_ ? deferred_->take_beside(matmul) : std::nullopt;
}

Tensor Optimizer::take_squares(std::int64_t elements) {
  if (!squares_) squares_ = builder_.persistent(MemoryKind::buffers, DType::fp32, most_squares_);
  const Tensor taken = squares_.slice(used_squares_, ceil_div(elements, op::kSquaresChunk));
  used_squares_ += taken.count;
  return taken;
}

op::AdamW Optimizer::take_update(int bucket, Range elements) {
  op::AdamW update = update_of(bucket, elements);
  update.squares = take_squares(elements.size());
  updates_[bucket].taken.push_back(elements);
  return update;
}

void Optimizer::gradient_final(int bucket) {
  const Label label = std::exchange(builder_.label, {Phase::update});
  const std::int64_t count = updates_[bucket].whole.grad.count;
  std::vector<Range> taken = updates_[bucket].taken;
  if (offloader_) taken.push_back(updates_[bucket].offloaded);
  taken.push_back({count, count});
  std::ranges::stable_sort(taken, {}, &Range::begin);
  std::int64_t begin = 0;
  for (const Range range : taken) {
    const Range rest{std::exchange(begin, range.end), range.begin};
    if (rest.size() == 0) continue;
    const op::AdamW update = take_update(bucket, rest);
    if (config_.clip > 0) {
      builder_.emit(op::SumSquares{update.grad, update.squares, update.counted}, Stream::update);
    } else {
      builder_.emit(update, Stream::update);
    }
  }
  if (offloader_) offload_gradient(bucket);
  builder_.label = label;
}

void Optimizer::offload_gradient(int bucket) {
  if (const Range offloaded = updates_[bucket].offloaded; offloaded.size() > 0) {
    const op::AdamW update = take_update(bucket, offloaded);
    builder_.emit(op::SumSquares{update.grad, update.squares, update.counted}, Stream::update);
  }
  offloader_->gradient_final(bucket);
  if (config_.clip <= 0) offloader_->update(bucket, {});
  // Offloaded gradients are temporaries, and this lets go of the previous bucket's.
  builder_.join(std::exchange(trailing_, builder_.latest(Stream::update)));
}

void Optimizer::finish() {
  const Tensor totals = builder_.program().totals;
  builder_.label = {Phase::update};
  // The totals need not wait for the host.
  for (std::size_t stream = 1; stream < index_of(Stream::download); ++stream)
    builder_.join(builder_.latest(static_cast<Stream>(stream)));
  builder_.emit(op::Sum{squares_.slice(0, used_squares_), totals.slice(1, 1)});
  // Axis by axis, since a communicator over all ranks would cost each of them its buffers.
  for (const Group group : {Group::tensor, Group::data, Group::replica, Group::pipeline}) {
    if (mesh_.place_in(group).size > 1) builder_.emit(op::AllReduce{group, totals});
  }
  if (deferred_) deferred_->finish();
  for (int bucket = 0; config_.clip > 0 && !deferred_ && bucket < std::ssize(updates_); ++bucket) {
    const Range offloaded = updates_[bucket].offloaded;
    const std::int64_t count = updates_[bucket].whole.grad.count;
    for (const Range elements : {Range{0, offloaded.begin}, Range{offloaded.end, count}}) {
      if (elements.size() > 0) builder_.emit(clipped_update_of(bucket, elements));
    }
    if (offloader_) offloader_->update(bucket, totals.slice(1, 1));
  }
  if (offloader_) offloader_->finish();
  builder_.join_all();
}

}  // namespace parorch
