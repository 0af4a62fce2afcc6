// The model's parameters as one tensor-parallel rank holds them, and their Hugging Face names.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/config/model.hpp"
#include "common/program/tensor.hpp"
#include "common/train/mesh.hpp"

namespace parorch {

/// A norm is its weight, then for GPT-2 its bias and, in a block, the bias of that branch's output
/// projection: one kernel gives the three gradients side by side. Matrices are [outputs, inputs].
enum class Role : std::uint8_t {
  attention_norm,
  qkv,
  qkv_bias,
  attention_out,
  mlp_norm,
  mlp_in,
  mlp_bias,
  mlp_out,
  final_norm,
  positions,
  table,
  head,
};

/// The order within a bucket. It makes one range each of what tensor-parallel ranks replicate, and
/// of what decays.
enum class Region : std::uint8_t {
  replicated_vectors,
  replicated_matrices,
  split_matrices,
  split_vectors
};

inline constexpr int kNoLayer = -1;

/// A block of one Hugging Face tensor.
struct Part {
  std::string name;
  std::int64_t rows = 0;
  bool transposed = false;
  Placement placement;
  std::int64_t count = 0;
  float mean = 0, deviation = 0;
};

/// Its parts lie end to end; any elements beyond them are padding that stays zero.
struct Parameter {
  Role role = Role::table;
  int layer = kNoLayer;
  Region region = Region::split_matrices;
  std::vector<Part> parts;
  std::int64_t count = 0;
};

/// The rank's share of the vocabulary: its real ids, and its rows with padding.
struct VocabShard {
  Range ids;
  std::int64_t rows = 0;
};

VocabShard vocab_shard(const ModelSpec& model, Axis tensor);

std::vector<Parameter> block_parameters(const ModelSpec& model, Axis tensor, int layer);
std::vector<Parameter> embedding_parameters(const ModelSpec& model, Axis tensor);
/// The final norm, and the head unless it is tied to the table.
std::vector<Parameter> head_parameters(const ModelSpec& model, Axis tensor);

}  // namespace parorch
