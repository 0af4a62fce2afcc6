// Judges whether a layout trained the same model as one rank did, from what the ranks reported.
#pragma once

#include <optional>
#include <string>

#include "common/base/numbers.hpp"
#include "orchestrator/group/group.hpp"

namespace parorch {

struct Comparison {
  double max_loss_error = 0;          ///< Absolute, over every step.
  double max_grad_error = 0;          ///< Relative, over every tensor and the global norm.
  std::optional<std::string> tensor;  ///< The first whose gradient differs.
  std::string mismatch;               ///< For a person; empty if all agrees.
};

/// Both groups ended ok and sent digests. `alone` ran in fp32; `dtype` sets the other's tolerances.
/// `rounding` is what one rank in bf16 came to, and widens those of bf16 up to a limit.
Comparison compare_training(const GroupOutcome& alone, const GroupOutcome& group, DType dtype,
                            const Comparison& rounding = {});

}  // namespace parorch
