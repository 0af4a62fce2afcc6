#include "common/train/bucket.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <utility>

#include "common/base/error.hpp"
#include "common/model/inventory.hpp"

namespace parorch {
namespace {

/// In elements: 128 bytes of bf16, for the matrix units' loads.
constexpr std::int64_t kParameterAlignment = 64;

Bucket lay_out(std::vector<Parameter> parameters, int ranks) {
  std::ranges::stable_sort(parameters, {}, &Parameter::region);
  Bucket bucket;
  for (Parameter& parameter : parameters) {
    const std::int64_t offset = bucket.count;
    bucket.count += round_up(parameter.count, kParameterAlignment);
    bucket.entries.push_back({std::move(parameter), offset});
  }
  bucket.count = round_up(bucket.count, kParameterAlignment * ranks);
  return bucket;
}

/// Of parameters that are alike in whether they train, and in who holds them.
Bucket make_bucket(std::vector<Parameter> parameters, const Config& config, const Mesh& mesh) {
  const bool is_buffer = parameters.front().is_buffer;
  const bool frozen = parameters.front().frozen;
  const Group group = parameters.front().of_experts ? Group::expert_data : Group::data;
  const int holders = mesh.place_in(group).size;
  const int replicas = mesh.place_in(Group::replica).size;
  Bucket bucket = lay_out(std::move(parameters), holders * replicas);
  bucket.frozen = frozen;
  bucket.type = is_buffer ? DType::fp32 : config.dtype;
  if (replicas > 1 && !frozen) bucket.replica_group = Group::replica;
  if (holders == 1 || is_buffer) return bucket;
  if (zero_stage(config) >= (frozen ? 3 : 1)) {
    bucket.shard_group = group;
  } else if (!frozen) {
    bucket.replica_group = group;
  }
  return bucket;
}

void extend(std::vector<Parameter>& parameters, std::vector<Parameter> more) {
  std::ranges::move(more, std::back_inserter(parameters));
}

}  // namespace

int zero_stage(const Config& config) {
  if (config.shard_group_size() == 1) return 0;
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
  int units = 0;
  const auto close = [&](std::vector<Parameter> parameters) {
    std::map<std::array<bool, 3>, std::vector<Parameter>> kinds;
    for (Parameter& each : parameters)
      kinds[{each.frozen, each.of_experts, each.is_buffer}].push_back(std::move(each));
    for (auto& [kind, alike] : kinds)
      buckets.emplace_back(make_bucket(std::move(alike), config, mesh)).unit = units;
    ++units;
  };
  const auto own = [&](const std::vector<TensorSpec>& tensors) {
    return shard_tensors(model, tensors, mesh.tensor(), mesh.expert());
  };

  if (!model.tied) {
    if (mesh.first_stage()) close(own(embedding_tensors(model)));
    if (mesh.last_stage()) close(own(head_tensors(model)));
  } else if (mesh.first_stage() || mesh.last_stage()) {
    std::vector<Parameter> tied = own(embedding_tensors(model));
    extend(tied, own(head_tensors(model)));
    close(std::move(tied));
    // Two stages need no further communicator for it.
    if (const int stages = mesh.pipeline().size; stages > 1 && !buckets.back().frozen)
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
  std::ranges::stable_partition(buckets, std::not_fn(&Bucket::frozen));
  return buckets;
}

}  // namespace parorch
