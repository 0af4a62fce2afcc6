// Collects the TensorSpecs of one layer, for the inventory.
#pragma once

#include "common/model/inventory.hpp"

namespace parorch {

class TensorList {
 public:
  TensorList(const ModelSpec& model, int layer) : model_(model), layer_(layer) {
    tensors_.reserve(16);
  }

  /// Each returns the new entry, for the caller to say more of it.
  TensorSpec& vector(Role role, std::string_view module, std::int64_t rows,
                     Split split = Split::none);
  TensorSpec& bias(Role role, std::string_view module, std::int64_t rows,
                   Split split = Split::none);
  TensorSpec& matrix(Role role, std::string_view module, std::int64_t rows, std::int64_t columns,
                     Split split, float scale = 1);
  /// An RMSNorm's weight within a branch, where each tensor-parallel rank has a term of its
  /// gradient.
  void inner_norm(Role role, std::string_view module, std::int64_t rows, const NormSpec& spec);
  /// The vectors of a norm over the residual stream.
  void norm(Role role, std::string_view module, const NormSpec& spec);

  /// Has the projections that share a stored tensor take turns in it, `rows` at a time.
  void interleave(Role role, std::int64_t rows);
  /// An A for each adapted module, and then a B for each of its projections. They start as PEFT's:
  /// A with the deviation of PyTorch's linear layers, and B at zero.
  void adapt(Role role, const LoraSpec& lora);

  std::vector<TensorSpec> take() { return std::move(tensors_); }

 private:
  TensorSpec& add(TensorSpec tensor);

  const ModelSpec& model_;
  int layer_;
  std::vector<TensorSpec> tensors_;
};

}  // namespace parorch
