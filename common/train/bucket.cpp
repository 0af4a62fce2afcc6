#include "common/train/bucket.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/base/error.hpp"
#include "common/model/inventory.hpp"

namespace parorch {
namespace {

/// In elements: 128 bytes of bf16, for the matrix units' loads.
constexpr std::int64_t kParameterAlignment = 64;

Bucket lay_out(std::vector<Parameter> parameters, int dp) {
  std::ranges::stable_sort(parameters, {}, &Parameter::region);
  Bucket bucket;
  for (Parameter& parameter : parameters) {
    const std::int64_t offset = bucket.count;
    bucket.count += round_up(parameter.count, kParameterAlignment);
    bucket.entries.push_back({std::move(parameter), offset});
  }
  bucket.count = round_up(bucket.count, kParameterAlignment * dp);
  return bucket;
}

void extend(std::vector<Parameter>& parameters, std::vector<Parameter> more) {
  std::ranges::move(more, std::back_inserter(parameters));
}

}  // namespace

int zero_stage(const Config& config) {
  if (config.dp() == 1) return 0;
  switch (config.strategy) {
    case Strategy::zero0:
    case Strategy::megatron:
      return 0;
    case Strategy::zero1:
      return 1;
    case Strategy::zero2:
      return 2;
    case Strategy::zero3:
      return 3;
  }
  unreachable();
}

Range Bucket::regions(Region first, Region last) const {
  Range range{count, count};
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (entry->parameter.region >= first) range.begin = entry->offset;
    if (entry->parameter.region > last) range.end = entry->offset;
  }
  return range;
}

std::vector<Bucket> make_buckets(const Config& config, const ModelSpec& model, const Mesh& mesh,
                                 const std::vector<Chunk>& chunks) {
  std::vector<Bucket> buckets;
  std::vector<Bucket> frozen;
  const auto close = [&](std::vector<Parameter> parameters) {
    const auto fixed = std::ranges::stable_partition(parameters, std::not_fn(&Parameter::frozen));
    const bool trains = fixed.size() < parameters.size();
    if (!fixed.empty()) {
      Bucket& bucket = frozen.emplace_back(lay_out({fixed.begin(), fixed.end()}, mesh.data().size));
      bucket.frozen = true;
      if (trains) bucket.adapters = static_cast<int>(buckets.size());
      if (zero_stage(config) == 3) bucket.shard_group = Group::data;
      parameters.erase(fixed.begin(), fixed.end());
    }
    if (!trains) return;
    Bucket& bucket = buckets.emplace_back(lay_out(std::move(parameters), mesh.data().size));
    if (mesh.data().size > 1)
      (zero_stage(config) > 0 ? bucket.shard_group : bucket.replica_group) = Group::data;
  };
  const auto own = [&](const std::vector<TensorSpec>& tensors) {
    return shard_tensors(model, tensors, mesh.tensor());
  };

  if (!model.tied) {
    if (mesh.first_stage()) close(own(embedding_tensors(model)));
    if (mesh.last_stage()) close(own(head_tensors(model)));
  } else if (mesh.first_stage() || mesh.last_stage()) {
    std::vector<Parameter> tied = own(embedding_tensors(model));
    extend(tied, own(head_tensors(model)));
    close(std::move(tied));
    // Two stages need no further communicator for it.
    if (const int stages = mesh.pipeline().size; stages > 1 && frozen.empty())
      buckets.back().tied_group = stages == 2 ? Group::pipeline : Group::embedding;
  }

  const double full_bytes = config.strategy == Strategy::zero3 ? 0 : config.bucket_mb * 1e6;
  for (std::size_t c = mesh.pipeline().index; c < chunks.size(); c += mesh.pipeline().size) {
    const int end = chunks[c].first_layer + chunks[c].layers;
    std::vector<Parameter> open;
    for (int layer = chunks[c].first_layer; layer < end; ++layer) {
      extend(open, own(layer_tensors(model, layer)));
      std::int64_t bytes = 0;
      for (const Parameter& parameter : open)
        bytes += parameter.frozen ? 0 : parameter.count * size_of(config.grad_dtype);
      if (static_cast<double>(bytes) >= full_bytes || layer == end - 1) {
        close(std::exchange(open, {}));
      }
    }
  }
  std::ranges::move(frozen, std::back_inserter(buckets));
  return buckets;
}

}  // namespace parorch
