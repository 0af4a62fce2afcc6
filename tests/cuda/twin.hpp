// Runs the same operations on the GPU, through the real back end, and in fp32 on the CPU, and
// compares what they write.
#pragma once

#include <functional>
#include <vector>

#include "common/program/builder.hpp"

namespace parorch::test {

/// A test's tensors and operations. It is written twice: in the GPU's type, and in fp32.
class Case {
 public:
  struct Master {
    Tensor weight, remainder;
  };
  /// A tensor that the host fills before the operations, or compares after them.
  struct Operand {
    Master place;
    std::vector<float> values;  ///< Empty for an output, which is filled with NaN.
    double tolerance = 0;       ///< 0 if it is not compared.
  };

  Case(DType type, bool on_gpu) : type_(type), on_gpu_(on_gpu) {}

  /// Normal values, which bf16 holds exactly, in the case's type or in fp32.
  Tensor input(std::int64_t count, float deviation = 1, float mean = 0);
  Tensor input_fp32(std::int64_t count, float deviation = 1);
  Tensor constant(std::vector<float> values);
  /// Below `limit`, the small ones often repeated.
  Tensor ids(std::int64_t count, int limit);
  Tensor ids(const std::vector<std::int32_t>& values);
  /// Weights with all of fp32's bits.
  Master master(std::int64_t count);
  Tensor scratch(std::int64_t count);
  Tensor scratch_fp32(std::int64_t count);
  /// Emits x's cast, both ways round.
  op::Quantize cast(const Tensor& x, std::int64_t columns, DType type,
                    const op::ExpertRows& rows = {});
  /// Compared exactly.
  Tensor output_ids(std::int64_t count);

  /// Has the tensor compared. Each element may be off by `tolerance` times its own size plus the
  /// tensor's root mean square; by default, by what the tensor's type allows.
  Tensor checked(const Tensor& tensor, double tolerance = 0);
  Tensor output(std::int64_t count) { return checked(scratch(count)); }
  Tensor output_fp32(std::int64_t count) { return checked(scratch_fp32(count)); }

  void emit(const Op& operation) { builder_.emit(operation); }
  void emit_pair(const Op& matmul, const Op& then) { builder_.emit_pair(matmul, then); }

  /// The type under test, for both writings.
  [[nodiscard]] DType type() const { return type_; }

  Program program;
  std::vector<Operand> operands;

 private:
  Tensor add(DType type, std::int64_t count, std::vector<float> values);
  [[nodiscard]] std::vector<float> random(std::int64_t count, float deviation, float mean,
                                          bool as_bf16) const;

  DType type_;
  bool on_gpu_;
  Builder builder_{program, false};
};

/// For a result that has been through bf16 twice, or is a sum of values that have.
inline double loose(const Case& c) { return c.type() == DType::bf16 ? 3e-2 : 5e-5; }

/// Checks `write`'s operations in fp32 and in bf16, or skips without a GPU. Returns the attention
/// that ran in bf16. Without `tune`, every fused kernel that can run does.
std::string check_twins(const std::function<void(Case&)>& write, bool tune = true);

/// The same in bf16 alone. It also skips on a GPU without fp8.
void check_fp8_twins(const std::function<void(Case&)>& write, bool tune = true);

}  // namespace parorch::test
