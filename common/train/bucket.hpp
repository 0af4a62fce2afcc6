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
  /// The first and the last stage both hold it, and sum their gradients.
  bool on_both_ends = false;
};

/// The elements `window` of a bucket, which this rank updates.
struct Shard {
  Range window;
  Tensor weight, grad;
};

/// A rank's buckets. Consecutive blocks share one until its gradients reach `bucket_mb`, but ZeRO-3
/// gathers a block at a time. A tied model keeps everything outside its blocks in a single bucket,
/// laid out alike on both ends of a pipeline so that their ZeRO shards line up.
std::vector<Bucket> make_buckets(const Config& config, const ModelSpec& model, const Mesh& mesh,
                                 const std::vector<Chunk>& chunks);

}  // namespace parorch
