// The model's parameters, listed once. Counts, FLOPs, stage costs, buckets, initial values, loading
// and saving all follow from this list.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/spec.hpp"

namespace parorch {

/// What a layer asks for. The tensors of one role lie end to end, and one kernel takes them: a
/// norm's are its weight, its bias and, where `bias_follows_norm`, the bias of that branch's output
/// projection.
enum class Role : std::uint8_t {
  attention_norm,
  qkv,
  qkv_bias,
  qk_norm,
  query_down,
  query_norm,
  query_up,
  kv_down,
  kv_norm,
  kv_up,
  sinks,
  attention_out,
  attention_out_bias,
  attention_post_norm,
  mlp_norm,
  mlp_in,
  mlp_bias,
  mlp_out,
  mlp_out_bias,
  mlp_post_norm,
  router,
  router_bias,
  selection_bias,
  shared_gate,
  experts_in,
  experts_in_bias,
  experts_out,
  experts_out_bias,
  final_norm,
  positions,
  table,
  head,
};

/// The linear layers that LoRA can adapt.
inline constexpr std::array kAdaptedRoles = {Role::qkv,     Role::query_down, Role::query_up,
                                             Role::kv_down, Role::kv_up,      Role::attention_out,
                                             Role::mlp_in,  Role::mlp_out};

/// A role's own weights, or one of the two matrices of their LoRA adapters.
enum class Adapter : std::uint8_t { none, a, b };

inline constexpr int kNoLayer = -1;

/// How tensor-parallel ranks share a tensor: as a column-parallel linear layer does, as a
/// row-parallel one, or by rows of a padded vocabulary.
enum class Split : std::uint8_t { none, outputs, inputs, vocabulary };

/// A matrix is [outputs, inputs] and decays; a vector is one column and does not.
struct TensorSpec {
  Role role = Role::table;
  int layer = kNoLayer;
  std::string_view module;
  bool is_bias = false;
  bool is_matrix = false;
  std::int64_t rows = 0;
  std::int64_t columns = 1;
  Split split = Split::none;
  float mean = 0, deviation = 0;  ///< Of its initial values.
  /// A checkpoint may keep several projections in one tensor of `stored_rows`.
  std::int64_t first_stored_row = 0;
  std::int64_t stored_rows = 0;
  std::int64_t interleaved_rows = 0;  ///< If they take turns there: the rows of one turn.
  Adapter adapter = Adapter::none;
  bool frozen = false;
  /// It is replicated, but each tensor-parallel rank computes only a term of its gradient.
  bool partial_gradient = false;
  /// Of LoRA's B: the first of the role's outputs that it adds to, and the first row of the role's
  /// A matrices that it reads.
  std::int64_t first_output = 0, first_a_row = 0;
  /// Its rows are so many experts', which expert-parallel ranks share out. Where those are split by
  /// outputs, each has a gate and an up projection.
  int experts = 0;
  bool is_buffer = false;   ///< No parameter: it is frozen, and stays in fp32.
  bool whole_name = false;  ///< `module` needs no ".weight" or ".bias".

  [[nodiscard]] std::int64_t count() const { return rows * columns; }
};

/// Whether an output projection's bias lies with the branch's norm, whose backward kernel then
/// sums its gradient on the way.
bool bias_follows_norm(const LayerSpec& layer);

/// Its adapters come last.
std::vector<TensorSpec> layer_tensors(const ModelSpec& model, int layer);
std::vector<TensorSpec> embedding_tensors(const ModelSpec& model);
/// The final norm, and the head unless it is tied to the embedding.
std::vector<TensorSpec> head_tensors(const ModelSpec& model);

/// Its name in transformers' state dict, without the family's prefix.
std::string name_of(const ModelSpec& model, const TensorSpec& tensor);
/// Whether checkpoints store it as [inputs, outputs].
bool is_transposed(const ModelSpec& model, const TensorSpec& tensor);

/// Of the whole model, without padding, tied weights once, and without adapters.
std::int64_t parameter_count(const ModelSpec& model);
/// Those that one token passes: all but the experts that it is not routed to.
std::int64_t active_count(const ModelSpec& model);
/// The adapters' if it has any, else all.
std::int64_t trainable_count(const ModelSpec& model);

/// For a person, in one line: family, parameters, layers, width and adapters.
std::string describe(const ModelSpec& model);

/// The weights of a layer's matrix multiplications that a token passes, and so its multiply-adds.
std::int64_t matmul_weights(const ModelSpec& model, int layer);

/// The elements a token that a layer keeps for its backward pass, beside the residual stream's.
std::int64_t inner_activations(const ModelSpec& model, int layer);

/// Forward and backward, without recompute; docs/results.md has the formula.
double flops_per_token(const ModelSpec& model, int seq);

}  // namespace parorch
