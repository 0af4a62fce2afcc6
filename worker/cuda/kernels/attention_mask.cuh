// Which keys a query sees: those of its shape, and among packed records only its own record's.
#pragma once

#include "worker/cuda/kernels/device.cuh"

namespace parorch::cuda {

struct AttentionMask {
  op::AttentionShape shape;
  op::PackedRecords records;
  const int* positions;  ///< Null without records.

  template <class Pass>
  AttentionMask(const Pass& op, const LaunchContext& context)
      : shape(op.shape), records(op.records), positions(context.at<int>(op.records.positions)) {}

  /// It never falls from one query to the next. With earlier keys it may lie past their end.
  __device__ int first_key(int sample, int query) const {
    if (positions == nullptr || query >= shape.seq) return shape.first_key(query);
    return records.first_key(shape, query, positions[int64_t{sample} * shape.seq + query]);
  }

  /// The first key of the first tile of `size` that the queries from `query` on need.
  __device__ int first_tile(int sample, int query, int size) const {
    return min(first_key(sample, query), shape.seq - 1) / size * size;
  }

  /// No query from here on sees the key.
  __device__ int end_query(int sample, int key) const {
    int end = shape.end_query(key);
    for (int low = 0; positions != nullptr && low < end;) {
      const int middle = (low + end) / 2;
      first_key(sample, middle) > key ? end = middle : low = middle + 1;
    }
    return end;
  }

  __device__ bool sees(int sample, int query, int key) const {
    return shape.sees(query, key) && (positions == nullptr || key >= first_key(sample, query));
  }

  /// Whether each of so many queries sees each of so many keys.
  __device__ bool sees_all(int sample, int query, int queries, int key, int keys) const {
    return shape.sees(query, key + keys - 1) && shape.sees(query + queries - 1, key) &&
           key >= first_key(sample, min(query + queries, shape.seq) - 1);
  }
};

/// What a softmax's sums are multiplied by; a query that sees no key has none.
__device__ inline float reciprocal_or_zero(float total) { return total == 0 ? 0 : 1 / total; }

}  // namespace parorch::cuda
