// Follows the losses and gradient norms that a program prints, to tell whether it has diverged.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "orchestrator/classify/finding.hpp"

namespace parorch {

/// Of several figures on a line, the last in this order counts.
enum class LoggedValue : std::uint8_t { none, zero, finite, not_finite };

/// The training loss that a log line shows, as in "loss 3.21", "'loss': nan" or "lm loss: inf".
LoggedValue read_loss(std::string_view lower_case_line);

class LossWatch {
 public:
  /// Returns the line's loss.
  LoggedValue read(std::string_view line, std::string_view lower_case_line, LineOrigin origin);

  /// The line on which the loss stopped being finite, unless it recovered.
  [[nodiscard]] const std::optional<Finding>& bad_loss() const { return bad_loss_; }
  /// The line since which the gradient norm has not been finite, if that is more than the few steps
  /// that fp16 skips, or if the loss reads 0, as it does where a trainer hides NaN. Else null.
  [[nodiscard]] const Finding* bad_gradients() const;
  [[nodiscard]] bool diverged() const { return bad_loss_ || bad_gradients() != nullptr; }

 private:
  std::optional<Finding> bad_loss_;
  std::optional<Finding> first_bad_norm_;
  std::int64_t bad_norms_ = 0;  ///< In a row.
  bool zero_loss_ = false;      ///< Since the last finite norm.
};

}  // namespace parorch
