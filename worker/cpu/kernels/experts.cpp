// Routing, and the experts' matmuls.
#include <span>
#include <tuple>
#include <vector>

#include "common/program/routing.hpp"
#include "worker/cpu/kernels/blas.hpp"
#include "worker/cpu/kernels/host.hpp"
#include "worker/cpu/kernels/vectors.hpp"

namespace parorch::cpu {
namespace {

struct OneThread {
  static constexpr int kLanes = 1;
  int lane = 0;

  static void sync() {}
  static float sum(float x) { return x; }
  static op::Candidate best(op::Candidate own) { return own; }
};

/// Calls `visit(choice, row, gate)` for those of a token's choices that have a row.
template <class Visit>
void for_each_choice(std::int64_t token, int top_k, const std::int32_t* slots, const float* gates,
                     Visit visit) {
  for (std::int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
    const std::int64_t row = slots != nullptr ? slots[i] : i;
    if (row >= 0) visit(i, row, gates != nullptr ? gates[i] : 1);
  }
}

}  // namespace

void run(const op::Route& op, const Host& host) {
  const op::RouterRule& rule = op.rule;
  host.parallel(op.logits.count / rule.experts, op.logits.count, [&](std::int64_t t) {
    float* logits = host.floats(op.logits) + t * rule.experts;
    add(logits, host.floats(op.bias), logits, rule.experts);
    std::vector<float> scratch(op::routing_scratch(rule));
    op::route_token(OneThread(), rule, logits, host.floats(op.selection_bias),
                    op.first_choice_of(t), scratch.data(), host.ids(op.choices) + t * rule.top_k,
                    host.floats(op.gates) + t * rule.top_k);
  });
}

void run(const op::RouteBackward& op, const Host& host) {
  const op::RouterRule& rule = op.rule;
  host.parallel(op.logits.count / rule.experts, op.logits.count, [&](std::int64_t t) {
    std::vector<float> scratch(op::routing_scratch(rule));
    op::route_token_backward(OneThread(), rule, host.floats(op.logits) + t * rule.experts,
                             host.ids(op.choices) + t * rule.top_k,
                             host.floats(op.grad_gates) + t * rule.top_k, host.floats(op.counts),
                             op.balance_weight, scratch.data());
    std::copy_n(scratch.begin(), rule.experts, host.floats(op.grad_logits) + t * rule.experts);
  });
}

void run(const op::SortTokens& op, const Host& host) {
  const std::span choices(host.ids(op.choices), op.choices.count);
  std::int32_t* slots = host.ids(op.slots);
  std::int32_t* row_experts = host.ids(op.row_experts);
  std::int32_t* offsets = host.ids(op.offsets);
  float* counts = host.floats(op.counts);
  const int experts = op.experts();
  std::vector<int> chosen(experts);
  for (const int expert : choices) {
    if (expert >= 0) ++chosen[expert];
  }
  std::vector<int> starts(experts);
  for (int e = 0, row = 0; e < experts; ++e) {
    if (e % op.per_part == 0) row = e / op.per_part * op.rows_a_part();
    starts[e] = row;
    row += op.rows_for(chosen[e]);
    if (op.offsets) std::tie(offsets[e], offsets[e + 1]) = std::pair(starts[e], row);
    counts[e] = static_cast<float>(chosen[e]);
    counts[experts + e] = static_cast<float>(std::max(0, chosen[e] - op.capacity));
  }
  std::fill_n(row_experts, op.row_experts.count, -1);
  std::vector<int> taken(experts);
  for (const int expert : choices) {
    const bool kept = expert >= 0 && taken[expert] < op.capacity;
    *slots = kept ? starts[expert] + taken[expert]++ : -1;
    if (kept) row_experts[*slots] = expert % op.per_part;
    ++slots;
  }
}

void run(const op::Permute& op, const Host& host) {
  const float* outputs = host.floats(op.outputs);
  float* out = host.floats(op.out);
  float* grad_gates = host.floats(op.grad_gates);
  const std::int64_t columns = op.columns;
  if (op.grad_gates) std::fill_n(grad_gates, op.grad_gates.count, 0.F);
  host.parallel(op.x.count / columns, op.out.count, [&](std::int64_t t) {
    const float* x = host.floats(op.x) + t * columns;
    for_each_choice(t, op.top_k(), host.ids(op.slots), host.floats(op.gates),
                    [&](std::int64_t choice, std::int64_t row, float gate) {
                      if (op.outputs) grad_gates[choice] = dot(x, outputs + row * columns, columns);
                      std::copy_n(x, columns, out + row * columns);
                      multiply(out + row * columns, gate, columns);
                    });
  });
  const std::int32_t* row_experts = host.ids(op.row_experts);
  const std::int64_t rows = op.row_experts ? *host.ids(op.rows.end()) : 0;
  for (std::int64_t row = 0; row < rows; ++row) {
    if (row_experts[row] < 0) std::fill_n(out + row * columns, columns, 0.F);
  }
}

void run(const op::Unpermute& op, const Host& host) {
  const float* rows = host.floats(op.rows);
  const std::int64_t columns = op.columns;
  host.parallel(op.out.count / columns, op.rows.count, [&](std::int64_t t) {
    float* out = host.floats(op.out) + t * columns;
    add(advanced(host.floats(op.addend), t * columns), nullptr, out, columns);
    for_each_choice(t, op.top_k(), host.ids(op.slots), host.floats(op.gates),
                    [&](std::int64_t /*choice*/, std::int64_t row, float gate) {
                      for (std::int64_t i = 0; i < columns; ++i)
                        out[i] += gate * rows[row * columns + i];
                    });
  });
}

void run(const op::GroupedMatmul& op, const Host& host) {
  if (is_fp8(op.a.type)) return run_in_fp8(op, host);
  const float* a = host.floats(op.a);
  const float* b = host.floats(op.b);
  const float* bias = host.floats(op.bias);
  float* out = host.floats(op.out);
  const std::int32_t* offsets = host.ids(op.rows.offsets);
  const std::int64_t outputs = op.outputs;
  const std::int64_t inputs = op.inputs;
  host.parallel(op.rows.experts(), op.a.count * inputs, [&](std::int64_t e) {
    const std::int64_t first = offsets[e];
    const std::int64_t rows = offsets[e + 1] - first;
    const std::int64_t matrix = e * outputs * inputs;
    switch (op.pass) {
      case op::GroupedMatmul::Pass::forward:
        for (std::int64_t r = first; r < first + rows; ++r)
          add(advanced(bias, e * outputs), nullptr, out + r * outputs, outputs);
        if (rows > 0)
          gemm(rows, outputs, inputs, 1, {a + first * inputs, inputs}, {b + matrix, inputs, true},
               1, out + first * outputs, outputs);
        break;
      case op::GroupedMatmul::Pass::input_gradient:
        if (rows > 0)
          gemm(rows, inputs, outputs, 1, {a + first * outputs, outputs}, {b + matrix, inputs}, 0,
               out + first * inputs, inputs);
        break;
      case op::GroupedMatmul::Pass::weight_gradient:
        if (!op.accumulate) std::fill_n(out + matrix, outputs * inputs, 0.F);
        if (rows > 0)
          gemm(outputs, inputs, rows, 1, {a + first * outputs, outputs, true},
               {b + first * inputs, inputs}, 1, out + matrix, inputs);
        break;
    }
  });
}

void run(const op::GroupedColumnSum& op, const Host& host) {
  const std::int32_t* offsets = host.ids(op.rows.offsets);
  const int experts = op.rows.experts();
  const std::int64_t columns = op.out.count / experts;
  for (int e = 0; e < experts; ++e)
    run(op::ColumnSum{cut_out(op.x, {offsets[e], offsets[e + 1]}, columns), op.out.part(e, experts),
                      op.accumulate},
        host);
}

}  // namespace parorch::cpu
