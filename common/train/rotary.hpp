// The angles of Llama's rotary position embedding.
#pragma once

#include <vector>

#include "common/config/model.hpp"

namespace parorch {

/// [seq, head_dim / 2, 2]: each angle's cosine and sine.
std::vector<float> rotary_angles(const ModelSpec& model, int seq);

}  // namespace parorch
