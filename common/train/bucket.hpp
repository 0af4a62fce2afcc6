// Parameters laid end to end, to be gathered, reduced and updated as one.
#pragma once

#include <vector>

#include "common/config/config.hpp"
#include "common/train/parameters.hpp"
#include "common/train/pipeline.hpp"

namespace parorch {

struct Bucket {
  struct Entry {
    Parameter parameter;
    std::int64_t offset = 0;
  };

  /// The elements of the regions from `first` to `last`.
  [[nodiscard]] Range regions(Region first, Region last) const;

  std::vector<Entry> entries;
  std::int64_t count = 0;  ///< With padding, so that it divides among the data-parallel ranks.
  // The groups over which its gradient is summed; none where this rank would be alone.
  std::optional<Group> shard_group;    ///< ZeRO: each rank updates a shard.
  std::optional<Group> replica_group;  ///< Each rank updates the same elements alike.
  std::optional<Group> tied_group;     ///< The first and the last stage both hold it.
  /// It has no gradient or optimizer state, and only ZeRO-3 shards it.
  bool frozen = false;
  DType type = DType::fp32;  ///< Of its weights.
  /// The buckets of a unit have the same layers, and so are gathered and reduced together: what
  /// trains and what is frozen, and the experts apart from the rest.
  int unit = 0;

  /// Whether ranks with other tokens add to its gradient.
  [[nodiscard]] bool is_reduced() const { return shard_group || replica_group; }
};

/// 0 to 3, and 0 where a rank is alone in its ZeRO group.
int zero_stage(const Config& config);

/// The elements `window` of a bucket, which this rank updates.
struct Shard {
  Range window;
  Tensor weight, grad;
};

/// A rank's buckets. Consecutive blocks share one until its gradients reach `bucket_mb`, but ZeRO-3
/// gathers a block at a time. A tied model keeps everything outside its blocks in a single bucket,
/// laid out alike on both ends of a pipeline so that their ZeRO shards line up. Frozen buckets come
/// last.
std::vector<Bucket> make_buckets(const Config& config, const ModelSpec& model, const Mesh& mesh,
                                 const std::vector<Chunk>& chunks);

}  // namespace parorch
