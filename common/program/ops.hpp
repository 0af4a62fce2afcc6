// Every operation of a training step. Each is a plain struct that lists its operands in
// `operands(read, write)`; an operand changed in place counts as written. Arithmetic is fp32
// whatever the storage type, and the same inputs give the same bits, which keeps replicas equal.
#pragma once

#include <variant>

#include "common/program/ops/attention.hpp"
#include "common/program/ops/communication.hpp"
#include "common/program/ops/experts.hpp"
#include "common/program/ops/layers.hpp"
#include "common/program/ops/optimizer.hpp"

namespace parorch {

using Op = std::variant<
    op::Join, op::Matmul, op::Add, op::Zero, op::ColumnSum, op::Sum, op::GeluBackward, op::Activate,
    op::ActivateBackward, op::Quantize, op::CopyMatrix, op::Norm, op::NormBackward, op::Rotary,
    op::QueryKeyNorm, op::QueryKeyNormBackward, op::QueryKeySums, op::Attention,
    op::AttentionBackward, op::Embed, op::EmbedBackward, op::LogitStats, op::CrossEntropy,
    op::Initialize, op::SumSquares, op::AdamW, op::Route, op::RouteBackward, op::SortTokens,
    op::Permute, op::Unpermute, op::GroupedMatmul, op::GroupedColumnSum, op::LatentQkv,
    op::AttentionSinks, op::AttentionSinksBackward, op::AttentionMerge, op::AllToAll,
    op::SendReceive, op::AllReduce, op::AllGather, op::ReduceScatter, op::Send, op::Receive,
    op::ScoreColumns, op::SelectColumns, op::ListColumns, op::CountUpdates, op::KeptAdamW,
    op::Accumulate, op::Copy, op::HostInitialize, op::HostAdamW, op::AwaitHost, op::MoveKept>;

/// Calls `visit(tensor, written)` for each operand that is present.
template <class Visit>
void for_each_operand(const Op& operation, Visit visit) {
  const auto each = [&](bool written) {
    return [&visit, written](const auto&... tensors) {
      ((tensors ? visit(tensors, written) : void()), ...);
    };
  };
  std::visit([&](const auto& body) { body.operands(each(false), each(true)); }, operation);
}

}  // namespace parorch
