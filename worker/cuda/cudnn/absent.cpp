#include "worker/cuda/cudnn/attention.hpp"

namespace parorch::cuda {

std::unique_ptr<CudnnAttention> make_cudnn_attention(const op::AttentionShape& /*shape*/,
                                                     std::int64_t /*scratch_bytes*/) {
  throw CudnnUnavailable("this build has no cuDNN");
}

std::optional<std::string> cudnn_version() { return std::nullopt; }

}  // namespace parorch::cuda
