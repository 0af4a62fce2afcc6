// cuBLASLt is column-major, so it computes outᵀ = bᵀ · aᵀ: our b is its first operand.
#include "worker/cuda/lt_matmul.hpp"

#include <fmt/format.h>

#include "worker/backend/backend.hpp"
#include "worker/cuda/matmul.hpp"

namespace parorch::cuda {

void check(cublasStatus_t status, std::string_view doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string message =
      fmt::format("cuBLASLt error while {}: {}", doing, cublasLtGetStatusName(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

std::uint32_t operand_alignment(const op::Matmul& op) {
  std::uint64_t bits = 16;
  for (const Tensor& tensor : {op.a, op.b, op.addend, op.out, op.gelu, op.bias}) {
    bits |= static_cast<std::uint64_t>(tensor.offset_bytes());
  }
  return static_cast<std::uint32_t>(bits & -bits);
}

LtMatmul::Layout LtMatmul::make_layout(const Tensor& tensor, std::int64_t rows,
                                       std::int64_t columns) {
  cublasLtMatrixLayout_t layout = nullptr;
  const cudaDataType_t type = tensor.type == DType::e4m3   ? CUDA_R_8F_E4M3
                              : tensor.type == DType::e5m2 ? CUDA_R_8F_E5M2
                              : tensor.type == DType::bf16 ? CUDA_R_16BF
                                                           : CUDA_R_32F;
  check(cublasLtMatrixLayoutCreate(&layout, type, columns, rows, columns), "describing a matrix");
  return Layout(layout);
}

template <class T>
void LtMatmul::set(cublasLtMatmulDescAttributes_t attribute, const T& value) {
  check(cublasLtMatmulDescSetAttribute(description_.get(), attribute, &value, sizeof(T)),
        "describing a matmul");
}

LtMatmul::LtMatmul(cublasLtHandle_t handle, const op::Matmul& op, Fusion fusion)
    : handle_(handle),
      fusion_(fusion),
      a_(op.transpose_a ? make_layout(op.a, op.k, op.m) : make_layout(op.a, op.m, op.k)),
      b_(op.transpose_b ? make_layout(op.b, op.n, op.k) : make_layout(op.b, op.k, op.n)),
      out_(make_layout(op.out, op.m, op.n)) {
  cublasLtMatmulDesc_t description = nullptr;
  // CUBLAS_COMPUTE_32F never uses TF32.
  check(cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describing a matmul");
  description_.reset(description);
  set(CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  // As in Transformer Engine, only the forward pass leaves its sums to the tensor cores' fewer
  // bits.
  if (op.a.type == DType::e4m3) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
  if (fusion == Fusion::bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (fusion == Fusion::bias_and_gelu) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, op.n);
  }
}

void LtMatmul::point_epilogue(const op::Matmul& op, const LaunchContext& context) {
  if (is_fp8(op.a.type)) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, context.at(op.scales.b));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, context.at(op.scales.a));
  }
  if (fusion_ != Fusion::none) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, context.at(op.bias));
  if (fusion_ == Fusion::bias_and_gelu) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, context.at(op.out));
  }
}

std::vector<cublasLtMatmulAlgo_t> LtMatmul::candidates(const op::Matmul& op,
                                                       const LaunchContext& context, int most) {
  point_epilogue(op, context);
  cublasLtMatmulPreference_t raw = nullptr;
  check(cublasLtMatmulPreferenceCreate(&raw), "asking for algorithms");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(raw);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(raw, attribute, &value, sizeof value),
          "asking for algorithms");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, Matmuls::kWorkspaceBytes);
  // Any other way of splitting k would round the partial sums to bf16.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, operand_alignment(op));
  }

  std::vector<cublasLtMatmulHeuristicResult_t> results(most);
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_, description_.get(), b_.get(), a_.get(), out_.get(),
                                     out_.get(), raw, most, results.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check(status, "asking for algorithms");
  std::vector<cublasLtMatmulAlgo_t> algorithms(found);
  for (int i = 0; i < found; ++i) algorithms[i] = results[i].algo;
  return algorithms;
}

cublasStatus_t LtMatmul::run(const op::Matmul& op, const cublasLtMatmulAlgo_t& algorithm,
                             const LaunchContext& context, void* workspace) {
  point_epilogue(op, context);
  const float one = 1;
  const float beta = op.addend ? 1 : 0;
  void* result = context.at(fusion_ == Fusion::bias_and_gelu ? op.gelu : op.out);
  const cublasStatus_t status = cublasLtMatmul(
      handle_, description_.get(), &one, context.at(op.b), b_.get(), context.at(op.a), a_.get(),
      &beta, op.addend ? context.at(op.addend) : result, out_.get(), result, out_.get(), &algorithm,
      workspace, Matmuls::kWorkspaceBytes, context.stream);
  const Tensor bias = fusion_ == Fusion::none ? op.bias : Tensor{};
  const Tensor gelu = fusion_ == Fusion::bias_and_gelu ? Tensor{} : op.gelu;
  if (bias || gelu) launch_epilogue(op.out, bias, gelu, context);
  return status;
}

}  // namespace parorch::cuda
