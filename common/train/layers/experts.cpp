#include "common/train/layers/experts.hpp"

namespace parorch {

using Pass = op::GroupedMatmul::Pass;

Experts::Experts(const LayerContext& context, const ExpertsSpec& spec, int layer)
    : context_(context),
      spec_(spec),
      shared_spec_(context.model.layer(layer).feed_forward),
      layer_(layer),
      width_(context.model.width),
      columns_(spec.width / context.config.tp),
      shared_columns_(shared_spec_.width / context.config.tp),
      in_{Role::experts_in, Role::experts_in_bias, 2 * columns_, width_},
      out_{Role::experts_out, Role::experts_out_bias, width_, columns_},
      branch_(context, {Role::mlp_norm, Role::mlp_out_bias, Role::mlp_post_norm}, layer),
      dispatcher_(context, spec),
      shared_in_(context, Role::mlp_in, layer, width_),
      shared_out_(context, Role::mlp_out, layer, shared_columns_) {}

op::Route Experts::route(const Tensor& input, Role role, op::Route settings) const {
  const std::int64_t choices = context_.tokens() * settings.rule.top_k;
  settings.logits = Linear(context_, role, layer_, width_).forward(input, {.in_fp32 = true});
  settings.choices = context_.builder.temporary(DType::int32, choices);
  settings.gates = context_.builder.temporary(DType::fp32, choices);
  if (role != Role::router || context_.config.routing != Routing::balanced) {
    context_.builder.emit(settings);
    return settings;
  }
  // A token's experts follow from its place in the global batch, whatever the layout.
  for (const TokenRun& run : context_.token_runs()) {
    op::Route part = settings;
    part.logits = cut_out(settings.logits, run.rows, spec_.count);
    part.choices = cut_out(settings.choices, run.rows, spec_.top_k);
    part.gates = cut_out(settings.gates, run.rows, spec_.top_k);
    part.first_choice = static_cast<int>(run.first_token * spec_.top_k % spec_.count);
    context_.builder.emit(part);
  }
  return settings;
}

void Experts::route_backward(const Tensor& input, Role role, op::RouteBackward backward,
                             const Tensor& grad_input) const {
  backward.grad_logits = context_.activation(backward.logits.count);
  context_.builder.emit(backward);
  if (role == Role::router)
    context_.sum_into_gradient(backward.grad_logits, Role::router_bias, layer_);
  Linear(context_, role, layer_, width_).add_backward(input, backward.grad_logits, grad_input);
}

bool Experts::adds_bias(const Projection& projection) const {
  return spec_.bias && (projection.bias == in_.bias || context_.mesh.tensor().index == 0);
}

op::GroupedMatmul Experts::project(const Projection& projection, const Tensor& x,
                                   const op::ExpertRows& rows) const {
  return {
      .pass = Pass::forward,
      .a = x,
      .b = context_.store.weight(projection.weight, layer_),
      .out = context_.activation(x.count / projection.inputs * projection.outputs),
      .rows = rows,
      .outputs = projection.outputs,
      .inputs = projection.inputs,
      .bias = adds_bias(projection) ? context_.store.weight(projection.bias, layer_) : Tensor{}};
}

op::GroupedMatmul Experts::input_gradient(const Projection& projection, const Tensor& grad,
                                          const op::ExpertRows& rows) const {
  return {.pass = Pass::input_gradient,
          .a = grad,
          .b = context_.store.weight(projection.weight, layer_),
          .out = context_.activation(grad.count / projection.outputs * projection.inputs),
          .rows = rows,
          .outputs = projection.outputs,
          .inputs = projection.inputs};
}

op::GroupedMatmul Experts::in_own_type(const Projection& projection,
                                       const op::GroupedMatmul& matmul) const {
  return context_.in_fp8(projection.weight, layer_, projection.outputs, projection.inputs)
             ? context_.casts.convert(matmul, {projection.weight, layer_})
             : matmul;
}

void Experts::emit(const Projection& projection, op::GroupedMatmul matmul,
                   const std::optional<Op>& then) const {
  matmul = in_own_type(projection, matmul);
  if (then && !is_fp8(matmul.a.type)) return context_.builder.emit_pair(matmul, *then);
  context_.builder.emit(matmul);
  if (then) context_.casts.emit_after(*then, {projection.weight, layer_});
}

void Experts::weight_gradient(const Projection& projection, const Tensor& x, const Tensor& grad,
                              const op::ExpertRows& rows) const {
  Builder& builder = context_.builder;
  ParameterStore& store = context_.store;
  store.multiply_into_gradient(
      in_own_type(
          projection,
          {Pass::weight_gradient, grad, x, {}, rows, projection.outputs, projection.inputs}),
      projection.weight, layer_);
  if (adds_bias(projection)) {
    const Gradient bias = store.gradient(projection.bias, layer_);
    builder.emit(op::GroupedColumnSum{grad, bias.tensor, rows, bias.accumulate}, Stream::gradient);
  }
}

op::Activate Experts::activate_routed(const Tensor& projected, const op::ExpertRows& rows) const {
  return {projected, context_.activation(projected.count / 2), columns_, spec_.activation, true,
          rows};
}

Tensor Experts::activate_shared(const Tensor& projected) const {
  const Tensor activated = context_.activation(projected.count / 2);
  context_.builder.emit(
      op::Activate{projected, activated, shared_columns_, shared_spec_.activation});
  return activated;
}

void Experts::shared_forward(const Tensor& input, Saved& saved) const {
  Network& shared = saved.shared;
  shared.projected = shared_in_.forward(input, {});
  shared.activated = activate_shared(shared.projected);
  if (!spec_.shared_gate) return;
  shared.output = shared_out_.forward(shared.activated, {});
  saved.shared_gate =
      route(input, Role::shared_gate, {.rule = {.experts = 1, .top_k = 1, .sigmoid = true}});
}

Experts::Saved Experts::activations(const Tensor& x) const {
  Saved saved{branch_.open(x)};
  const Tensor input = context_.gather(saved.branch.pre.output);
  saved.route = route(input, Role::router,
                      {.bias = context_.store.weight(Role::router_bias, layer_),
                       .selection_bias = context_.store.weight(Role::selection_bias, layer_),
                       .rule = {spec_.count, spec_.top_k, spec_.groups, spec_.top_groups,
                                spec_.sigmoid, spec_.normalize, static_cast<float>(spec_.scale)}});
  saved.plan = dispatcher_.plan(saved.route.choices);
  const op::ExpertRows& rows = saved.plan.rows;
  Network& routed = saved.routed;
  routed.input = dispatcher_.dispatch(saved.plan, {.x = input});
  const op::GroupedMatmul up = project(in_, routed.input, rows);
  routed.projected = up.out;
  const op::Activate activate = activate_routed(routed.projected, rows);
  routed.activated = activate.out;
  emit(in_, up, activate);
  const op::GroupedMatmul down = project(out_, routed.activated, rows);
  emit(out_, down);
  routed.output = dispatcher_.combine(saved.plan, down.out);
  if (shared_columns_ > 0) shared_forward(input, saved);
  return saved;
}

Tensor Experts::output(const Saved& saved, const Tensor& residual) const {
  const bool whole = context_.config.tp == 1;
  Tensor sum = whole ? residual : Tensor{};
  const auto add = [&](const Tensor& rows, const Tensor& slots, const Tensor& gates) {
    const Tensor more = context_.activation(context_.tokens() * width_);
    context_.builder.emit(op::Unpermute{rows, slots, gates, sum, more, width_});
    sum = more;
  };
  if (spec_.shared_gate) {
    add(saved.shared.output, {}, saved.shared_gate.gates);
  } else if (shared_columns_ > 0) {
    sum = shared_out_.forward(saved.shared.activated, {.residual = sum});
  }
  add(saved.routed.output, saved.plan.own().slots, saved.route.gates);
  if (whole) return sum;
  sum = context_.reduce(sum);
  context_.builder.emit(op::Add{sum, residual, {}, sum});
  return sum;
}

void Experts::shared_backward(const Saved& saved, const Tensor& input, Tensor grad,
                              const Tensor& grad_input) const {
  const Network& shared = saved.shared;
  if (spec_.shared_gate) {
    const op::Route& gate = saved.shared_gate;
    const op::Permute weighed{
        .x = grad,
        .gates = gate.gates,
        .out = context_.activation(grad.count),
        .columns = width_,
        .outputs = shared.output,
        .grad_gates = context_.builder.temporary(DType::fp32, gate.gates.count)};
    context_.builder.emit(weighed);
    route_backward(input, Role::shared_gate,
                   {.logits = gate.logits,
                    .choices = gate.choices,
                    .grad_gates = weighed.grad_gates,
                    .rule = gate.rule},
                   grad_input);
    grad = weighed.out;
  }
  const Tensor grad_activated = context_.activation(shared.activated.count);
  const Tensor activated = context_.kept_or_recomputed(
      shared.activated, [&] { return activate_shared(shared.projected); });
  shared_out_.backward(activated, grad, grad_activated);
  context_.builder.emit(op::ActivateBackward{grad_activated, shared.projected, shared_columns_,
                                             shared_spec_.activation});
  shared_in_.add_backward(input, shared.projected, grad_input);
}

void Experts::count_tokens(const Tensor& counts) const {
  Tensor& total = context_.builder.program().expert_counts[layer_];
  if (!total) total = context_.builder.persistent(MemoryKind::buffers, DType::fp32, counts.count);
  context_.builder.emit(op::Add{total, counts, {}, total}, Stream::gradient);
}

Tensor Experts::routed_backward(const Saved& saved, const Tensor& input,
                                const Tensor& grad_outputs) const {
  const Network& routed = saved.routed;
  const op::ExpertRows& rows = saved.plan.rows;
  const bool trains = context_.store.trains(in_.weight, layer_);
  const auto activate_again = [&] {
    const op::Activate activate = activate_routed(routed.projected, rows);
    context_.builder.emit(activate);
    return activate.out;
  };
  const Tensor activated =
      trains ? context_.kept_or_recomputed(routed.activated, activate_again) : Tensor{};
  const op::GroupedMatmul down = input_gradient(out_, grad_outputs, rows);
  // It turns `projected` into its own gradient.
  emit(out_, down,
       op::ActivateBackward{down.out, routed.projected, columns_, spec_.activation, true, rows});
  if (trains) {
    context_.schedule([*this, activated, grad_outputs, rows] {
      weight_gradient(out_, activated, grad_outputs, rows);
    });
  }
  const op::GroupedMatmul up = input_gradient(in_, routed.projected, rows);
  emit(in_, up);
  if (trains) {
    context_.schedule([*this, routed, plan = saved.plan, input] {
      // Rows that came from other ranks are worth keeping.
      const auto sort_again = [&] {
        return context_.config.ep > 1 ? routed.input : dispatcher_.dispatch(plan, {.x = input});
      };
      weight_gradient(in_, context_.kept_or_recomputed(routed.input, sort_again), routed.projected,
                      plan.rows);
    });
  }
  return dispatcher_.combine(saved.plan, up.out);
}

Tensor Experts::choices_of_microbatch(const Tensor& counts) const {
  const Tensor own = counts.part(0, 2);
  if (context_.config.cp == 1) return own;
  const Tensor all = context_.builder.temporary(DType::fp32, own.count);
  context_.builder.emit(copy_matrix({own}, {all}, 1, own.count));
  context_.builder.communicate(op::AllReduce{Group::context, all});
  return all;
}

Tensor Experts::backward(const Saved& saved, const Tensor& grad) const {
  const Config& config = context_.config;
  const op::Route& route = saved.route;
  const Tensor counts = saved.plan.own().counts;
  const Tensor chosen = config.router_loss > 0 ? choices_of_microbatch(counts) : Tensor{};
  const Tensor grad_sum = context_.gather(grad);
  const Tensor input = context_.gather_for_weight_gradient(branch_.input(saved.branch));
  const Tensor grad_gates = context_.builder.temporary(DType::fp32, route.gates.count);
  const Tensor grad_outputs = dispatcher_.dispatch(saved.plan, {.x = grad_sum,
                                                                .gates = route.gates,
                                                                .outputs = saved.routed.output,
                                                                .grad_gates = grad_gates});
  const Tensor grad_rows = routed_backward(saved, input, grad_outputs);
  const Tensor grad_input = context_.activation(grad_sum.count);
  context_.builder.emit(op::Unpermute{
      .rows = grad_rows, .slots = saved.plan.own().slots, .out = grad_input, .columns = width_});

  // Megatron's: experts × the sum of each one's share of the choices times its mean score. It is
  // averaged over the batch's microbatches, and each tensor-parallel rank adds its part.
  const double tokens = 1.0 * config.micro_batch * config.seq;
  const double balance = config.router_loss * spec_.count / (spec_.top_k * tokens * tokens) /
                         (config.microbatches() * config.dp() * config.tp);
  route_backward(input, Role::router,
                 {route.logits,
                  route.choices,
                  grad_gates,
                  chosen,
                  {},
                  route.rule,
                  static_cast<float>(balance)},
                 grad_input);
  if (shared_columns_ > 0) shared_backward(saved, input, grad_sum, grad_input);
  count_tokens(counts);
  return branch_.open_backward(saved.branch, context_.reduce(grad_input), grad);
}

}  // namespace parorch
