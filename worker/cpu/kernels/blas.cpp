#include "worker/cpu/kernels/blas.hpp"

#include <cblas.h>

#include <sstream>

namespace parorch::cpu {

void gemm(std::int64_t m, std::int64_t n, std::int64_t k, float alpha, Matrix a, Matrix b,
          float beta, float* out, std::int64_t out_stride) {
  [[maybe_unused]] static const bool single_threaded = (openblas_set_num_threads(1), true);
  const auto size = [](std::int64_t value) { return static_cast<blasint>(value); };
  cblas_sgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
              b.transposed ? CblasTrans : CblasNoTrans, size(m), size(n), size(k), alpha, a.data,
              size(a.stride), b.data, size(b.stride), beta, out, size(out_stride));
}

std::string blas_version() {
  std::istringstream words(openblas_get_config());  // "OpenBLAS 0.3.21 DYNAMIC_ARCH ..."
  std::string version;
  words >> version >> version;
  return version;
}

std::string blas_core() { return openblas_get_corename(); }

}  // namespace parorch::cpu
