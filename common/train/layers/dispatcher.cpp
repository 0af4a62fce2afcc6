#include "common/train/layers/dispatcher.hpp"

#include <cmath>

namespace parorch {
namespace {

std::int64_t expert_capacity(const Config& config, const ExpertsSpec& spec, std::int64_t tokens) {
  const std::int64_t choices = tokens * spec.top_k;
  // Balanced routing goes round the experts within each run of tokens.
  const std::int64_t runs = config.cp > 1 ? 2 * std::int64_t{config.micro_batch} : 1;
  const std::int64_t most =
      config.routing == Routing::balanced ? runs * ceil_div(choices / runs, spec.count) : tokens;
  if (config.capacity_factor == 0) return most;
  const double allowed =
      std::ceil(static_cast<double>(choices) / spec.count * config.capacity_factor);
  return static_cast<std::int64_t>(std::min(allowed, static_cast<double>(most)));
}

}  // namespace

Dispatcher::Dispatcher(const LayerContext& context, const ExpertsSpec& spec)
    : context_(context),
      spec_(spec),
      ranks_(context.config.ep),
      local_experts_(spec.count / ranks_),
      capacity_(expert_capacity(context.config, spec, context.tokens())),
      message_rows_(std::min(capacity_ * local_experts_, context.tokens() * spec.top_k)) {}

op::SortTokens Dispatcher::sort(const Tensor& choices, int experts, std::int64_t rows) const {
  Builder& builder = context_.builder;
  return {.choices = choices,
          .slots = builder.temporary(DType::int32, choices.count),
          .row_experts = builder.temporary(DType::int32, rows),
          .counts = builder.temporary(DType::fp32, std::int64_t{2} * experts),
          .per_part = local_experts_,
          .capacity = static_cast<int>(capacity_)};
}

Tensor Dispatcher::exchange(const Tensor& parts) const {
  const Tensor received = context_.builder.temporary(parts.type, parts.count);
  context_.builder.emit(op::AllToAll{Group::expert, parts, received});
  return received;
}

Dispatcher::Plan Dispatcher::plan(const Tensor& choices) const {
  Plan plan;
  if (ranks_ > 1) {
    plan.sent = sort(choices, spec_.count, ranks_ * message_rows_);
    context_.builder.emit(plan.sent);
  }
  const std::int64_t padding = std::int64_t{local_experts_} * (op::kExpertRowMultiple - 1);
  const std::int64_t rows =
      std::min(round_up(ranks_ * message_rows_ + padding, op::kExpertRowMultiple),
               local_experts_ * round_up(ranks_ * capacity_, op::kExpertRowMultiple));
  plan.local = sort(ranks_ > 1 ? exchange(plan.sent.row_experts) : choices, local_experts_, rows);
  plan.local.capacity *= ranks_;
  plan.local.offsets = context_.builder.temporary(DType::int32, local_experts_ + 1);
  context_.builder.emit(plan.local);
  plan.rows = {plan.local.offsets, std::min(rows, choices.count + padding / 2)};
  return plan;
}

Tensor Dispatcher::dispatch(const Plan& plan, op::Permute permute) const {
  const std::int64_t width = context_.model.width;
  const auto sorted = [&](const op::SortTokens& order) {
    permute.slots = order.slots;
    permute.columns = width;
    permute.out = context_.activation(order.row_experts.count * width);
    context_.builder.emit(permute);
    return permute.out;
  };
  if (ranks_ > 1) permute = {.x = exchange(sorted(plan.sent))};
  permute.rows = plan.rows;
  permute.row_experts = plan.local.row_experts;
  return sorted(plan.local);
}

Tensor Dispatcher::combine(const Plan& plan, const Tensor& rows) const {
  if (ranks_ == 1) return rows;
  const std::int64_t width = context_.model.width;
  const Tensor messages = context_.activation(plan.local.slots.count * width);
  context_.builder.emit(
      op::Unpermute{.rows = rows, .slots = plan.local.slots, .out = messages, .columns = width});
  return exchange(messages);
}

}  // namespace parorch
