// The model's inventory of parameters, cut into the shares of one tensor- and expert-parallel rank.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/model/inventory.hpp"
#include "common/program/tensor.hpp"
#include "common/train/mesh.hpp"

namespace parorch {

/// The order within a bucket. It makes one range each of what tensor-parallel ranks replicate, of
/// the gradients that they sum, and of what decays. `partial` is TensorSpec's `partial_gradient`.
enum class Region : std::uint8_t {
  replicated_vectors,
  partial_vectors,
  partial_matrices,
  replicated_matrices,
  split_matrices,
  split_vectors
};

/// This rank's block of one Hugging Face tensor.
struct TensorShard {
  std::string name;
  std::int64_t rows = 0;
  bool transposed = false;
  Placement placement;
  std::int64_t count = 0;
  float mean = 0, deviation = 0;
  std::int64_t first_output = 0, first_a_row = 0;  ///< As TensorSpec's, in this rank's outputs.
};

/// The tensors of one role. They lie end to end; any elements beyond are padding that stays zero.
struct Parameter {
  Role role = Role::table;
  int layer = kNoLayer;
  Region region = Region::split_matrices;
  Adapter adapter = Adapter::none;
  bool frozen = false;
  bool of_experts = false;  ///< Other expert-parallel ranks hold others.
  bool is_buffer = false;
  std::vector<TensorShard> shards;
  std::int64_t count = 0;
};

/// The rank's share of the vocabulary: its real ids, and its rows with padding.
struct VocabShard {
  Range ids;
  std::int64_t rows = 0;
};

VocabShard vocab_shard(const ModelSpec& model, Axis tensor);

std::vector<Parameter> shard_tensors(const ModelSpec& model, const std::vector<TensorSpec>& specs,
                                     Axis tensor, Axis expert = {});

}  // namespace parorch
