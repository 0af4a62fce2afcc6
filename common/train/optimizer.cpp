#include "common/train/optimizer.hpp"

#include <algorithm>
#include <utility>

#include "common/base/text.hpp"

namespace parorch {
namespace {

/// The elements that this rank adds to the norm; between them the ranks count each weight once.
Range counted_elements(const Bucket& bucket, const Mesh& mesh) {
  if (bucket.on_both_ends && !mesh.first_stage()) return {};
  const Region first = mesh.tensor.index == 0 ? Region::replicated_vectors : Region::split_matrices;
  const Range range = bucket.regions(first, Region::split_vectors);
  const std::int64_t share = bucket.count / mesh.data.size;
  const std::int64_t begin = std::max(range.begin, mesh.data.index * share);
  return {begin, std::max(begin, std::min(range.end, (mesh.data.index + 1) * share))};
}

}  // namespace

Optimizer::Optimizer(Builder& builder, const Config& config, const Mesh& mesh)
    : builder_(builder), config_(config), mesh_(mesh) {
  builder.program().schedule = builder.persistent(MemoryKind::buffers, DType::fp32, 3);
  builder.program().totals = builder.persistent(MemoryKind::buffers, DType::fp32, 2);
}

void Optimizer::add(const Bucket& bucket, const Shard& shard) {
  const auto state = [&](DType type) {
    return builder_.persistent(MemoryKind::optimizer_states, type, shard.window.size());
  };
  updates_.push_back({
      .grad = shard.grad,
      .schedule = builder_.program().schedule,
      .weight = shard.weight,
      .remainder = config_.dtype == DType::bf16 ? state(DType::int16) : Tensor{},
      .mean = state(DType::fp32),
      .square = state(DType::fp32),
      .decayed =
          bucket.regions(Region::replicated_matrices, Region::split_matrices).within(shard.window),
      .counted = counted_elements(bucket, mesh_).within(shard.window),
      .weight_decay = static_cast<float>(config_.weight_decay),
      .clip = static_cast<float>(config_.clip),
  });
  taken_.emplace_back();
  // Each parameter that is updated by itself, and each gap beside one, may round up once.
  most_squares_ +=
      ceil_div(shard.window.size(), op::kSquaresChunk) + 2 * std::ssize(bucket.entries);
  add_pieces(bucket, shard, updates_.back().remainder);
}

void Optimizer::add_pieces(const Bucket& bucket, const Shard& shard, const Tensor& remainder) {
  Program& program = builder_.program();
  for (const Bucket::Entry& entry : bucket.entries) {
    std::int64_t offset = entry.offset;
    for (const Part& part : entry.parameter.parts) {
      const Range whole{offset, offset + part.count};
      offset = whole.end;
      const Range own = whole.within(shard.window);
      if (own.size() == 0) continue;
      const auto cut = [&](const Tensor& tensor) { return tensor.slice(own.begin, own.size()); };
      Placement placement = part.placement;
      placement.first = shard.window.begin + own.begin - whole.begin;
      program.pieces.push_back({part.name, part.rows, part.transposed, placement, cut(shard.weight),
                                cut(remainder), cut(shard.grad)});
      const std::uint64_t key = random_bits(stable_hash(part.name), config_.seed);
      program.initialize.push_back({op::Initialize{cut(shard.weight), cut(remainder), placement,
                                                   key, part.mean, part.deviation}});
    }
  }
}

op::AdamW Optimizer::take_update(int bucket, Range elements) {
  op::AdamW update = updates_[bucket];
  for (Tensor* tensor :
       {&update.grad, &update.weight, &update.remainder, &update.mean, &update.square}) {
    *tensor = tensor->slice(elements.begin, elements.size());
  }
  update.decayed = update.decayed.within(elements);
  update.counted = update.counted.within(elements);
  if (!squares_) squares_ = builder_.persistent(MemoryKind::buffers, DType::fp32, most_squares_);
  update.squares = squares_.slice(used_squares_, ceil_div(elements.size(), op::kSquaresChunk));
  used_squares_ += update.squares.count;
  taken_[bucket].push_back(elements);
  return update;
}

void Optimizer::gradient_final(int bucket) {
  const Label label = std::exchange(builder_.label, {Phase::update});
  std::vector<Range> taken = taken_[bucket];
  taken.push_back({updates_[bucket].grad.count, updates_[bucket].grad.count});
  std::ranges::sort(taken, {}, &Range::begin);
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
  builder_.label = label;
}

void Optimizer::finish() {
  const Tensor totals = builder_.program().totals;
  builder_.label = {Phase::update};
  builder_.join_all();
  builder_.emit(op::Sum{squares_.slice(0, used_squares_), totals.slice(1, 1)});
  // Axis by axis, since a communicator over all ranks would cost each of them its buffers.
  for (const Group group : {Group::tensor, Group::data, Group::pipeline}) {
    if (!mesh_.members(group).empty()) builder_.emit(op::AllReduce{group, totals});
  }
  if (config_.clip <= 0) return;
  for (op::AdamW update : updates_) {
    update.total_squares = totals.slice(1, 1);
    builder_.emit(update);
  }
}

}  // namespace parorch
