// Takes tokens to their experts and back, across the expert-parallel ranks.
//
// NCCL needs a message's size on the host, where the routing is not known. So the message to each
// rank has room for the most rows that its experts can get, and carries each row's expert, or -1.
#pragma once

#include "common/train/layers/context.hpp"

namespace parorch {

class Dispatcher {
 public:
  /// Where the rows go. `sent` is only for several ranks.
  struct Plan {
    op::SortTokens sent, local;
    op::ExpertRows rows;

    /// Of this rank's tokens.
    [[nodiscard]] const op::SortTokens& own() const { return sent.slots ? sent : local; }
  };

  Dispatcher(const LayerContext& context, const ExpertsSpec& spec);

  [[nodiscard]] Plan plan(const Tensor& choices) const;

  /// Does `permute`, which has only its x and what weighs it, and returns the local experts' rows.
  [[nodiscard]] Tensor dispatch(const Plan& plan, op::Permute permute) const;
  /// From the local experts' rows to those that this rank's `own().slots` index.
  [[nodiscard]] Tensor combine(const Plan& plan, const Tensor& rows) const;

 private:
  [[nodiscard]] op::SortTokens sort(const Tensor& choices, int experts, std::int64_t rows) const;
  [[nodiscard]] Tensor exchange(const Tensor& parts) const;

  const LayerContext& context_;
  const ExpertsSpec& spec_;
  int ranks_, local_experts_;
  std::int64_t capacity_;      ///< The most of one rank's tokens that an expert takes.
  std::int64_t message_rows_;  ///< And that one rank's experts take.
};

}  // namespace parorch
