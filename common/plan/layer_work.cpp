#include "common/plan/layer_work.hpp"

#include <algorithm>
#include <map>

#include "common/base/error.hpp"
#include "common/train/layers/head.hpp"

namespace parorch {
namespace {

double as_real(std::int64_t count) { return static_cast<double>(count); }
std::int64_t at_least_one(double count) { return std::max<std::int64_t>(1, std::llround(count)); }

// Without FlashAttention each score is kept before and after dropout, with dropout's mask, and the
// two matmuls, the softmax and dropout each pass over them.
constexpr double kKeptScoreElements = 2.5;
constexpr double kForwardScorePasses = 6.5;
constexpr double kBackwardScorePasses = 8.5;

}  // namespace

LayerShape::LayerShape(const ModelSpec& model, int layer)
    : spec(model.layer(layer)),
      inner_activations(as_real(parorch::inner_activations(model, layer))) {
  // The tensors of one role are one matmul.
  std::map<std::pair<Role, Adapter>, Matrix> by_role;
  for (const TensorSpec& tensor : layer_tensors(model, layer)) {
    const double count = as_real(tensor.count());
    (tensor.experts > 0            ? experts
     : tensor.split == Split::none ? replicated
                                   : split)
        .add({count, tensor.frozen ? 0 : count}, 1);
    if (!tensor.is_matrix || tensor.is_bias) continue;
    Matrix& matrix = by_role[{tensor.role, tensor.adapter}];
    matrix = {matrix.outputs + tensor.rows / std::max(tensor.experts, 1), tensor.columns,
              tensor.split, tensor.experts > 0, !tensor.frozen};
  }
  for (const auto& [role, matrix] : by_role) matrices.push_back(matrix);
  if (spec.experts)
    inner_activations -= spec.experts->top_k * (2.0 * model.width + 3.0 * spec.experts->width);
}

WorkModel::WorkModel(const Config& config, const ModelSpec& model, const Stack& stack,
                     const Hardware& hardware, CostModel& costs, int node_size)
    : config_(config),
      model_(model),
      stack_(stack),
      hardware_(hardware),
      costs_(costs),
      node_size_(node_size),
      tokens_(as_real(config.rank_tokens())),
      element_bytes_(as_real(size_of(config.dtype))),
      whole_bytes_(tokens_ * model.width * element_bytes_),
      residual_bytes_(whole_bytes_ / (config.sequence_parallel ? config.tp : 1)) {}

double WorkModel::transfer_ms(Exchange exchange, int ranks, int stride, double bytes) const {
  if (ranks == 1 || bytes == 0) return 0;
  return costs_.transfer_ms({exchange, ranks, bytes}, std::clamp(node_size_ / stride, 1, ranks));
}

double WorkModel::message_ms() const {
  const bool crosses_nodes = config_.ranks > node_size_;
  const double bytes = whole_bytes_ / config_.tp;
  return costs_.transfer_ms({.bytes = bytes}, crosses_nodes ? 1 : 2) +
         (config_.sequence_parallel
              ? 0
              : transfer_ms(Exchange::all_gather, config_.tp, 1, whole_bytes_));
}

double WorkModel::kernel_ms(double bytes) const { return costs_.nominal_ms({.bytes = bytes}); }

WorkModel::Matmuls WorkModel::matmuls(double rows, double outputs, double inputs, bool trains,
                                      int experts) const {
  const auto ms = [&](std::string_view kind, double m, double n, double k, double bytes) {
    const Workload work{{at_least_one(m), at_least_one(n), at_least_one(k)}, 2 * m * n * k, bytes};
    return costs_.computation_ms({kind, work}) / stack_.matmul_efficiency;
  };
  const double weights = experts * outputs * inputs;
  const double passed_bytes = experts > 1 ? weights * element_bytes_ : 0;
  const double summed_bytes = config_.microbatches() > 1 || experts > 1
                                  ? weights * as_real(size_of(config_.grad_dtype))
                                  : 0;
  return {ms("matmul-nt", rows, outputs, inputs, passed_bytes),
          ms("matmul-nn", rows, inputs, outputs, passed_bytes),
          trains ? ms("matmul-tn", experts * outputs, inputs, rows / experts, summed_bytes) : 0};
}

double WorkModel::routed_rows(const ExpertsSpec& experts) const {
  const bool own_tokens = expert_tp() == 1 && config_.sequence_parallel;
  return tokens_ * experts.top_k / (own_tokens ? config_.tp : 1);
}

double WorkModel::room_for_rows(const ExpertsSpec& experts) const {
  // Other stacks read the counts on the host, and send only the rows that there are.
  if (!stack_.is_own() || config_.routing == Routing::balanced) return 1;
  const double room = std::min<double>(config_.ep, 1.0 * experts.count / experts.top_k);
  return config_.capacity_factor > 0 ? std::min(room, config_.capacity_factor) : room;
}

double WorkModel::fp8_speedup() const {
  return config_.fp8 ? 1 + std::max(0.0, hardware_.fp8_speedup - 1) * stack_.fp8_efficiency : 1;
}

double WorkModel::add_matmuls(const LayerShape& shape, Work& work) const {
  const double speedup = fp8_speedup();
  double weight_gradient_ms = 0;
  for (const LayerShape::Matrix& matrix : shape.matrices) {
    const ExpertsSpec experts =
        matrix.of_experts ? shape.spec.experts.value_or(ExpertsSpec()) : ExpertsSpec();
    const double parts = matrix.of_experts ? expert_tp() : config_.tp;
    const Matmuls times =
        matmuls(matrix.of_experts ? routed_rows(experts) : tokens_,
                as_real(matrix.outputs) / (matrix.split == Split::outputs ? parts : 1),
                as_real(matrix.inputs) / (matrix.split == Split::inputs ? parts : 1), matrix.trains,
                std::max(1, experts.count / config_.ep));
    work.forward[Cause::matmul] += times.forward_ms / speedup;
    work.backward[Cause::matmul] += (times.input_gradient_ms + times.weight_gradient_ms) / speedup;
    weight_gradient_ms += times.weight_gradient_ms / speedup;
  }
  return weight_gradient_ms;
}

double WorkModel::scores(const AttentionSpec& attention) const {
  return stack_.stores_scores ? tokens_ * config_.seq * attention.heads / config_.tp : 0;
}

void WorkModel::add_attention(const AttentionSpec& attention, Work& work) const {
  const op::AttentionShape shape{.batch = config_.micro_batch,
                                 .seq = config_.seq,
                                 .heads = attention.heads / config_.tp,
                                 .kv_heads = std::max(1, attention.kv_heads / config_.tp),
                                 .head_dim = attention.head_dim,
                                 .window = attention.window < config_.seq ? attention.window : 0,
                                 .soft_cap = static_cast<float>(attention.soft_cap),
                                 .value_dim = attention.value_dim};
  const double query_bytes = tokens_ * as_real(shape.out_columns()) * element_bytes_;
  const double key_bytes = tokens_ * as_real(shape.key_value_columns()) * element_bytes_;
  // Under context parallelism: the other ranks that one exchanges with, and the part that it sends.
  const int chunk = config_.seq / (2 * config_.cp);
  const int keys = attention.keys_seen(config_.seq);
  const double peers =
      config_.cp > 1 ? std::min(config_.cp - 1.0, 2 * std::ceil(1.0 * keys / chunk)) : 0;
  const double shared = config_.cp > 1 ? std::min(1.0, 1.0 * keys / chunk) : 0;
  for (const bool backward : {false, true}) {
    CauseTimes& pass = backward ? work.backward : work.forward;
    const double operand_bytes = (2 * query_bytes + key_bytes) * (backward ? 2.5 : 1);
    if (stack_.stores_scores) {
      const double count = scores(attention);
      pass[Cause::attention] = costs_.nominal_ms(
          {.flops = count * (shape.head_dim + shape.value_size()) * (backward ? 4 : 2),
           .bytes = operand_bytes + count * element_bytes_ *
                                        (backward ? kBackwardScorePasses : kForwardScorePasses)});
    } else {
      pass[Cause::attention] =
          costs_.computation_ms(attention_of(shape, backward, operand_bytes * config_.cp)) /
          config_.cp;
    }
    pass[Cause::attention] /= stack_.attention_efficiency;
    if (peers == 0) continue;
    // Each other rank's keys make two more kernels a sample, whose results are summed in fp32.
    const double tiles = (2 * peers + 1) * config_.micro_batch;
    const double tile_bytes = shared * query_bytes / config_.micro_batch / 2;
    pass[Cause::attention] +=
        tiles * (backward ? 4 * kernel_ms(4 * tile_bytes) : 2 * kernel_ms(4 * tile_bytes));
    const bool crosses_nodes = config_.tp * config_.cp > node_size_;
    const double ring_ms = peers * (backward ? 2 : 1) *
                           costs_.transfer_ms({.bytes = shared * key_bytes}, crosses_nodes ? 1 : 2);
    const double hidden_ms = std::min(stack_.context_overlap * ring_ms, pass[Cause::attention]);
    pass[Cause::context] = ring_ms - hidden_ms * (1 - hardware_.contention);
    work.host_ms += peers * stack_.collective_host_ms;
  }
}

double WorkModel::activation_bytes(const LayerSpec& spec) const {
  const double routed =
      spec.experts ? routed_rows(*spec.experts) * spec.experts->width / expert_tp() : 0;
  return (tokens_ * spec.feed_forward.width / config_.tp + routed) * element_bytes_;
}

void WorkModel::add_elementwise(const LayerSpec& spec, Work& work) const {
  const AttentionSpec& attention = spec.attention;
  const double unfused = spec.norm.kind == NormKind::rms_norm ? stack_.rms_norm_traffic : 1;
  const int norms = (spec.pre_norm ? 2 : 0) + (spec.post_norm ? 2 : 0);
  const double query_key_bytes = tokens_ * element_bytes_ / config_.tp *
                                 as_real(attention.query_width() + attention.key_width());
  const int query_key_kernels =
      (attention.rotary ? 1 : 0) + (attention.qk_norm != QkNorm::none ? 1 : 0);
  const bool gated = spec.feed_forward.gated || spec.experts;
  for (const bool backward : {false, true}) {
    // Each kernel reads its inputs and writes its outputs once.
    double ms = unfused * (norms * kernel_ms((backward ? 4 : 2) * residual_bytes_) +
                           query_key_kernels * kernel_ms(2 * query_key_bytes));
    ms += kernel_ms((gated ? 3 : 1) * (backward ? 5.0 / 3 : 1) * activation_bytes(spec));
    if (!backward) ms += 2 * kernel_ms((config_.tp > 1 ? 3 : 1) * residual_bytes_);
    if (spec.experts) {
      const double moved_bytes = routed_rows(*spec.experts) * model_.width * element_bytes_;
      ms += (config_.ep > 1 ? 4 : 2) * kernel_ms((backward ? 2 : 1.5) * moved_bytes) +
            4 * kernel_ms(0);
    }
    (backward ? work.backward : work.forward)[Cause::other_compute] +=
        ms * stack_.elementwise_traffic;
  }
}

void WorkModel::add_tensor_collectives(double all_reduces, Work& work) const {
  if (config_.tp == 1) return;
  const auto ms = [&](Exchange exchange) {
    return transfer_ms(exchange, config_.tp, 1, whole_bytes_);
  };
  const bool split = config_.sequence_parallel;
  const double forward_ms =
      all_reduces *
      (split ? ms(Exchange::all_gather) + ms(Exchange::reduce_scatter) : ms(Exchange::all_reduce));
  // Sequence parallelism gathers the input again for the weight's gradient.
  const double backward_ms = forward_ms + (split ? all_reduces * ms(Exchange::all_gather) : 0);
  // Our engine hides them only behind weight gradients, and the second gather behind input
  // gradients.
  const double window_ms = stack_.is_own()
                               ? work.backward[Cause::matmul] * (split ? 1 : 0.5)
                               : work.forward[Cause::matmul] + work.backward[Cause::matmul];
  // The backward pass has weight gradients to hide behind, so it goes first.
  const double hidden_ms = std::min(stack_.tensor_overlap * (forward_ms + backward_ms), window_ms) *
                           (1 - hardware_.contention);
  work.backward[Cause::tensor] = std::max(0.0, backward_ms - hidden_ms);
  work.forward[Cause::tensor] = forward_ms - std::max(0.0, hidden_ms - backward_ms);
  work.host_ms += all_reduces * (split ? 5 : 2) * stack_.collective_host_ms;
}

void WorkModel::add_dispatch(const ExpertsSpec& experts, Work& work) const {
  const double bytes =
      room_for_rows(experts) * routed_rows(experts) * model_.width * element_bytes_;
  work.forward[Cause::expert] = work.backward[Cause::expert] =
      2 * transfer_ms(Exchange::all_to_all, config_.ep, expert_tp(), bytes) *
      (1 - stack_.expert_overlap);
  // Routing, sorting and the grouped matmuls launch about as much again as a dense layer does.
  work.host_ms += stack_.layer_host_ms + (config_.ep > 1 ? 4 * stack_.collective_host_ms : 0);
}

double WorkModel::kept_bytes(const LayerShape& shape) const {
  const LayerSpec& spec = shape.spec;
  const int norms = (spec.pre_norm ? 2 : 0) + (spec.post_norm ? 2 : 0);
  double bytes = (2 + norms + stack_.residual_copies) * residual_bytes_ +
                 tokens_ * shape.inner_activations / config_.tp * element_bytes_ +
                 kKeptScoreElements * scores(spec.attention) * element_bytes_;
  if (spec.norm.kind == NormKind::rms_norm) {
    const AttentionSpec& attention = spec.attention;
    const double heads = attention.qk_norm == QkNorm::none
                             ? 0
                             : as_real(attention.query_width() + attention.key_width());
    bytes += stack_.rms_norm_copies *
             (norms * residual_bytes_ + tokens_ * heads / config_.tp * element_bytes_);
  }
  if (spec.feed_forward.gated || spec.experts) bytes += stack_.gate_copies * activation_bytes(spec);
  if (spec.experts) {
    const double rows = room_for_rows(*spec.experts) * routed_rows(*spec.experts);
    const double padding = 1.0 * op::kExpertRowMultiple * spec.experts->count / config_.ep;
    const double padded = rows + (stack_.is_own() ? padding : 0);
    bytes += element_bytes_ * ((stack_.routed_copies * rows + padded - rows) * model_.width +
                               padded * 3 * spec.experts->width / expert_tp());
    if (config_.fp8) bytes -= rows * model_.width;
  }
  // The matmuls keep their inputs in 8 bits.
  if (config_.fp8) bytes -= residual_bytes_ + activation_bytes(spec) / 2;
  return bytes;
}

void WorkModel::recompute_selectively(const LayerSpec& spec, Work& work) const {
  double& again_ms = work.backward[Cause::recompute];
  switch (stack_.selective) {
    case Stack::Selective::unsupported:
      return;
    case Stack::Selective::elementwise:
      again_ms = stack_.elementwise_traffic *
                 (2 * kernel_ms(2 * residual_bytes_) +
                  kernel_ms((spec.feed_forward.gated ? 3 : 2) * activation_bytes(spec)));
      work.kept_bytes -= (spec.pre_norm ? 2 : 0) * residual_bytes_ + activation_bytes(spec);
      if (spec.experts && config_.ep == 1) work.kept_bytes -= spec.experts->top_k * whole_bytes_;
      return;
    case Stack::Selective::attention:
      again_ms = work.forward[Cause::attention];
      work.kept_bytes -= kKeptScoreElements * scores(spec.attention) * element_bytes_;
      return;
    case Stack::Selective::every_other_matmul: {
      again_ms = work.forward[Cause::other_compute] + work.forward[Cause::matmul] / 2 +
                 work.forward[Cause::tensor] / 2;
      // The input, two sums on the residual stream; queries, values and attention's result; the
      // gate.
      const AttentionSpec& attention = spec.attention;
      const double heads =
          as_real(attention.query_width() + attention.key_width() + attention.out_width());
      work.kept_bytes = 2 * residual_bytes_ + tokens_ * heads / config_.tp * element_bytes_ +
                        activation_bytes(spec);
      return;
    }
  }
  unreachable();
}

LayerWork WorkModel::layer(const LayerShape& shape) const {
  const LayerSpec& spec = shape.spec;
  LayerWork layer;
  Work& work = layer.plain;
  work.host_ms = stack_.layer_host_ms;
  layer.weight_gradient_ms = add_matmuls(shape, work);
  add_attention(spec.attention, work);
  add_elementwise(spec, work);
  const bool splits_mlp = !spec.experts || expert_tp() > 1 || spec.feed_forward.width > 0;
  add_tensor_collectives(splits_mlp ? 2 : 1, work);
  if (spec.experts) add_dispatch(*spec.experts, work);
  const double whole_kept_bytes = work.kept_bytes = kept_bytes(shape);

  layer.recomputed = work;
  layer.recomputed.kept_bytes = residual_bytes_;
  // The forward pass is about a third of the host's work.
  layer.recomputed.host_ms *= 4.0 / 3;
  CauseTimes again = work.forward;
  if (stack_.is_own() && !spec.post_norm && !spec.experts) {
    // It leaves out the last projection, whose result the backward pass does not need.
    again[Cause::matmul] -=
        matmuls(tokens_, model_.width, 1.0 * spec.feed_forward.width / config_.tp, false)
            .forward_ms /
        fp8_speedup();
    again[Cause::tensor] /= 2;
  }
  for (const Cause cause : {Cause::matmul, Cause::attention, Cause::other_compute})
    again[Cause::recompute] += std::exchange(again[cause], 0);
  layer.recomputed.backward.add(again, 1);
  if (config_.recompute == Recompute::selective) recompute_selectively(spec, work);

  const double kept = config_.recompute == Recompute::full ? residual_bytes_ : work.kept_bytes;
  layer.working_bytes = whole_kept_bytes - kept + 2 * whole_bytes_ + activation_bytes(spec) +
                        2 * scores(spec.attention) * element_bytes_;
  // In our engine the last layer's weight gradients still hold their operands, gathered or
  // recomputed.
  if (stack_.is_own() && config_.tp > 1) layer.working_bytes += 3 * whole_bytes_;
  if (stack_.is_own() && config_.recompute == Recompute::full)
    layer.working_bytes += whole_kept_bytes / 2;
  if (spec.experts) {
    layer.working_bytes += 2 * room_for_rows(*spec.experts) * routed_rows(*spec.experts) *
                           model_.width * element_bytes_;
  }
  layer.dense = shape.replicated;
  layer.dense.add(shape.split, 1.0 / config_.tp);
  layer.experts.add(shape.experts, 1.0 / expert_tp() / config_.ep);
  return layer;
}

HeadWork WorkModel::head() const {
  const double vocab = as_real(round_up(ceil_div(model_.vocab, config_.tp), 128));
  const double logits = tokens_ * vocab;
  const Matmuls times = matmuls(tokens_, vocab, model_.width, !model_.lora);
  HeadWork head;
  Work& work = head.work;
  work.forward[Cause::matmul] = times.forward_ms;
  work.backward[Cause::matmul] = times.input_gradient_ms + times.weight_gradient_ms;
  work.forward[Cause::other_compute] =
      stack_.loss_traffic * kernel_ms(2 * logits * element_bytes_) +
      stack_.elementwise_traffic * 4 * kernel_ms(3 * residual_bytes_);
  // The embedding's reduction and the head's.
  add_tensor_collectives(1, work);
  work.host_ms += stack_.layer_host_ms / 2;
  work.kept_bytes = residual_bytes_ + 2 * whole_bytes_;
  head.logit_bytes =
      stack_.logit_bytes > 0
          ? stack_.logit_bytes * logits
          : element_bytes_ * std::min(logits, as_real(most_logits(std::llround(vocab))));
  return head;
}

}  // namespace parorch
