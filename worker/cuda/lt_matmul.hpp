// One row-major matmul as cuBLASLt wants it described.
#pragma once

#include <cublasLt.h>

#include <vector>

#include "worker/cuda/kernels/launch.hpp"
#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {

void check(cublasStatus_t status, std::string_view doing);

/// How much of the epilogue the library does; a kernel of ours does the rest.
enum class Fusion : std::uint8_t { none, bias, bias_and_gelu };

/// The largest power of two, up to 16, that divides the address of each operand.
std::uint32_t operand_alignment(const op::Matmul& op);

class LtMatmul {
 public:
  LtMatmul(cublasLtHandle_t handle, const op::Matmul& op, Fusion fusion);

  /// Best first, by the library's guess; none if it cannot do this fusion.
  [[nodiscard]] std::vector<cublasLtMatmulAlgo_t> candidates(const op::Matmul& op,
                                                             const LaunchContext& context,
                                                             int most);

  /// `op` must have the shape, types and epilogue of the one given to the constructor.
  cublasStatus_t run(const op::Matmul& op, const cublasLtMatmulAlgo_t& algorithm,
                     const LaunchContext& context, void* workspace);

  [[nodiscard]] Fusion fusion() const { return fusion_; }

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static Layout make_layout(const Tensor& tensor, std::int64_t rows, std::int64_t columns);
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, const T& value);
  void point_epilogue(const op::Matmul& op, const LaunchContext& context);

  cublasLtHandle_t handle_;
  Fusion fusion_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description_;
  Layout a_, b_, out_;
};

}  // namespace parorch::cuda
