// Matmuls on the calling thread. The kernels spread tiles over their own threads, since a
// second pool inside OpenBLAS would compete with them for the cores.
#pragma once

#include <cstdint>
#include <string>

namespace parorch::cpu {

/// Row-major, with `stride` elements between the rows as they are stored.
struct Matrix {
  const float* data;
  std::int64_t stride;
  bool transposed = false;
};

/// out[m, n] = alpha · a[m, k] · b[k, n] + beta · out, where a `beta` of 0 ignores what out held.
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, float alpha, Matrix a, Matrix b,
          float beta, float* out, std::int64_t out_stride);

std::string blas_version();
/// The processor whose kernels OpenBLAS chose, such as "Haswell".
std::string blas_core();

}  // namespace parorch::cpu
