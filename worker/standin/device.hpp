// Carries an answer out on the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "worker/standin/answer.hpp"

namespace parorch::standin {

/// Queues a kernel that does the writes and stays for the answer's time. Like NCCL's, it holds some
/// multiprocessors meanwhile, which computation on other streams must do without.
cudaError_t launch(const Answer& answer, cudaStream_t stream);

}  // namespace parorch::standin
