// Turns the blocks' matmuls into 8-bit ones, with a scale for each tensor. Both operands of such a
// matmul must run along the sum, so a tensor is cast once, both ways round, and later matmuls find
// that cast. What backward keeps of a matmul's input is then its transposed cast alone.
#pragma once

#include <map>
#include <tuple>

#include "common/model/inventory.hpp"
#include "common/program/builder.hpp"

namespace parorch {

/// A tensor must not be changed in place between two matmuls that take it.
class Fp8Casts {
 public:
  /// Whose operands they are, so that a cast has the same history in each microbatch.
  struct LinearId {
    Role role;
    int layer;
  };

  /// Unless it `keeps_weights`, backward casts a weight again, which saves a byte a parameter.
  Fp8Casts(Builder& builder, bool keeps_weights)
      : builder_(builder), keeps_weights_(keeps_weights) {}

  /// Emits the casts that a linear layer's matmul lacks, and returns it in fp8.
  op::Matmul convert(op::Matmul matmul, LinearId site);
  op::GroupedMatmul convert(op::GroupedMatmul matmul, LinearId site);

  /// Emits what follows a matmul. An activation's result is cast at once, for one kernel to do
  /// both.
  void emit_after(const Op& then, LinearId site);

  /// Drops the casts that no matmul took, and pairs those that alone read an activation's result.
  void finish();

 private:
  enum class Operand : std::uint8_t { input, weight, gradient, activated, activation_gradient };

  const op::Quantize& cast(const Tensor& x, std::int64_t columns, LinearId site, Operand operand,
                           const op::ExpertRows& rows = {});

  Builder& builder_;
  bool keeps_weights_;
  std::map<std::tuple<int, std::int64_t, std::int64_t, DType, bool>, op::Quantize> casts_;
  std::map<std::tuple<Role, int, Operand>, Tensor> histories_;
};

}  // namespace parorch
