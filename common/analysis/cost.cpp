#include "common/analysis/cost.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>

namespace parorch {
namespace {

double real(std::int64_t value) { return static_cast<double>(value); }

double operand_bytes(const Op& operation) {
  double bytes = 0;
  for_each_operand(operation, [&](const Tensor& tensor, bool) { bytes += real(tensor.bytes()); });
  return bytes;
}

/// The rows of the grouped matmul before an Unpermute, which does not itself know how many it gets.
std::int64_t expected_rows_before(const std::vector<Instruction>& step, std::size_t index) {
  while (index > 0) {
    if (const auto* matmul = std::get_if<op::GroupedMatmul>(&step[--index].op))
      return matmul->rows.expected;
  }
  return std::numeric_limits<std::int64_t>::max();
}

/// Experts' buffers are sized for the worst routing, and their kernels pass only the rows in use.
std::optional<double> routed_bytes(const std::vector<Instruction>& step, std::size_t index) {
  const Op& operation = step[index].op;
  const auto used = [](const Tensor& tensor, std::int64_t rows, std::int64_t columns) {
    return real(std::min(tensor.count, rows * columns) * size_of(tensor.type));
  };
  if (const auto* o = std::get_if<op::Activate>(&operation); o != nullptr && o->rows.offsets)
    return 3 * used(o->out, o->rows.expected, o->columns);
  if (const auto* o = std::get_if<op::ActivateBackward>(&operation);
      o != nullptr && o->rows.offsets)
    return 5 * used(o->grad_out, o->rows.expected, o->columns);
  if (const auto* o = std::get_if<op::Quantize>(&operation); o != nullptr && o->rows.offsets)
    return used(o->x, o->rows.expected, o->columns) + used(o->out, o->rows.expected, o->columns) +
           used(o->transposed, o->rows.expected, o->columns);
  if (const auto* o = std::get_if<op::GroupedColumnSum>(&operation))
    return used(o->x, o->rows.expected, o->out.count / o->rows.experts()) + real(o->out.bytes());
  if (const auto* o = std::get_if<op::Permute>(&operation); o != nullptr && o->slots) {
    const std::int64_t rows = o->rows.offsets ? o->rows.expected : o->slots.count;
    return used(o->x, rows, o->columns) + used(o->out, rows, o->columns) +
           used(o->outputs, rows, o->columns) + real(o->slots.bytes());
  }
  if (const auto* o = std::get_if<op::Unpermute>(&operation); o != nullptr && o->slots) {
    const std::int64_t rows = std::min(o->slots.count, expected_rows_before(step, index));
    return used(o->rows, rows, o->columns) +
           real(o->out.bytes() + o->addend.bytes() + o->slots.bytes());
  }
  return std::nullopt;
}

/// Operands that are read and written count twice, and tables only for the rows that are used.
double traffic_bytes(const Op& operation) {
  if (const auto* embed = std::get_if<op::Embed>(&operation)) return 2 * real(embed->out.bytes());
  if (const auto* back = std::get_if<op::EmbedBackward>(&operation))
    return 3 * real(back->grad_out.bytes());
  if (const auto* copy = std::get_if<op::CopyMatrix>(&operation))
    return real(copy->rows * copy->columns *
                (size_of(copy->from.type) + (copy->accumulate ? 2 : 1) * size_of(copy->to.type)));
  if (const auto* norm = std::get_if<op::QueryKeyNorm>(&operation))
    return 3 * real(norm->input.bytes());
  if (const auto* back = std::get_if<op::QueryKeyNormBackward>(&operation))
    return 4 * real(back->input.bytes());
  double bytes = operand_bytes(operation);
  const auto again = [&](const auto&... tensors) { ((bytes += real(tensors.bytes())), ...); };
  if (const auto* o = std::get_if<op::AdamW>(&operation))
    again(o->weight, o->remainder, o->mean, o->square);
  if (const auto* o = std::get_if<op::KeptAdamW>(&operation)) again(o->weight, o->state);
  if (const auto* o = std::get_if<op::Accumulate>(&operation)) again(o->sum);
  if (const auto* o = std::get_if<op::GeluBackward>(&operation)) again(o->grad);
  if (const auto* o = std::get_if<op::ActivateBackward>(&operation)) again(o->x);
  if (const auto* o = std::get_if<op::Rotary>(&operation)) again(o->qkv);
  if (const auto* o = std::get_if<op::AttentionSinks>(&operation)) again(o->out);
  if (const auto* o = std::get_if<op::AttentionMerge>(&operation)) again(o->out);
  if (const auto* o = std::get_if<op::CrossEntropy>(&operation)) again(o->logits);
  return bytes;
}

Computation matmul_of(const op::Matmul& matmul, const Op* then) {
  Workload work{{matmul.m, matmul.n, matmul.k},
                2 * real(matmul.m) * real(matmul.n) * real(matmul.k),
                real(matmul.addend.bytes() + matmul.gelu.bytes())};
  if (then != nullptr) work.bytes += traffic_bytes(*then);
  if (std::get_if<op::AdamW>(then) != nullptr) return {"matmul+adamw", work};
  if (std::get_if<op::GeluBackward>(then) != nullptr) return {"matmul+gelu-backward", work};
  if (matmul.gelu) return {"matmul+gelu", work};
  if (matmul.transpose_a) return {"matmul-tn", work};
  return {matmul.transpose_b ? "matmul-nt" : "matmul-nn", work};
}

/// As one plain matmul of all the rows, which also passes the weights of every local expert.
/// `paired_bytes` are those of the activation that it is paired with.
Computation grouped_matmul_of(const op::GroupedMatmul& matmul, double paired_bytes) {
  using Pass = op::GroupedMatmul::Pass;
  const std::int64_t rows = matmul.rows.expected;
  const double flops = 2 * real(rows) * matmul.outputs * matmul.inputs;
  if (matmul.pass == Pass::weight_gradient) {
    const std::int64_t experts = matmul.rows.experts();
    return {"matmul-tn",
            {{experts * matmul.outputs, matmul.inputs, ceil_div(rows, experts)},
             flops,
             (matmul.accumulate ? 2 : 1) * real(matmul.out.bytes())}};
  }
  const double bytes = real(matmul.b.bytes()) + paired_bytes;
  if (matmul.pass == Pass::forward)
    return {"matmul-nt", {{rows, matmul.outputs, matmul.inputs}, flops, bytes}};
  return {"matmul-nn", {{rows, matmul.inputs, matmul.outputs}, flops, bytes}};
}

/// cuDNN has no soft cap, so our own kernel runs. The ratios for heads of 128 were measured on an
/// H100, without a cap. Those for 256 are estimates, with which Gemma 2 2B at 8,192 tokens comes
/// out 6% slow.
double soft_cap_slowdown(const op::AttentionShape& shape, bool backward) {
  if (shape.soft_cap == 0) return 1;
  if (!backward) return 1.9;
  return shape.head_dim > 128 ? 3 : 1.6;
}

std::vector<double> lengths_ms(const Json& timeline) {
  std::vector<double> times(timeline.size() / 2);
  for (std::size_t i = 0; i < times.size(); ++i)
    times[i] = (timeline[2 * i + 1].get<double>() - timeline[2 * i].get<double>()) / 1e6;
  return times;
}

double squared_distance(const Workload& a, const Workload& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.shape.size(); ++i)
    sum += std::pow(std::log2(real(a.shape.at(i)) / real(b.shape.at(i))), 2);
  return sum;
}

}  // namespace

/// The causal half, or the window, of its matmuls, which reach about two thirds of a plain one's
/// rate because of the softmax between them.
Computation attention_of(const op::AttentionShape& shape, bool backward, double bytes) {
  constexpr double kSoftmaxCost = 1.5;
  const int depth =
      backward ? 3 * shape.head_dim + 2 * shape.value_size() : shape.head_dim + shape.value_size();
  const std::int64_t heads = std::int64_t{shape.batch} * shape.heads;
  // Twice the scores that are computed.
  const double hidden = std::pow(shape.seq + shape.lead() - shape.keys_seen(), 2);
  const double area = real(heads) * (real(shape.seq) * (shape.seq + shape.lead()) - hidden);
  return {backward ? op::AttentionBackward::kName : op::Attention::kName,
          {{heads, shape.seq, shape.head_dim}, kSoftmaxCost * area * depth, bytes},
          soft_cap_slowdown(shape, backward)};
}

std::optional<Computation> computation_at(const std::vector<Instruction>& step, std::size_t index) {
  const Op& operation = step[index].op;
  if ((index > 0 && step[index - 1].paired) || std::holds_alternative<op::Join>(operation) ||
      group_of(operation) || is_offloaded(operation)) {
    return std::nullopt;
  }
  if (const auto* matmul = std::get_if<op::Matmul>(&operation)) {
    Computation dense = matmul_of(*matmul, step[index].paired ? &step[index + 1].op : nullptr);
    dense.fp8 = is_fp8(matmul->a.type);
    return dense;
  }
  if (const auto* matmul = std::get_if<op::GroupedMatmul>(&operation)) {
    Computation grouped = grouped_matmul_of(
        *matmul, step[index].paired ? routed_bytes(step, index + 1).value_or(0) : 0);
    // Odd sizes miss the tensor cores, at about 17 TFLOP/s on an H100.
    if ((matmul->outputs | matmul->inputs) % 8 != 0) grouped.gpu_slowdown = 30;
    grouped.fp8 = is_fp8(matmul->a.type);
    return grouped;
  }
  const double bytes = routed_bytes(step, index).value_or(traffic_bytes(operation));
  Workload work{{std::max<std::int64_t>(1, std::llround(bytes)), 1, 1}, 0, bytes};
  if (const auto* o = std::get_if<op::Attention>(&operation))
    return attention_of(o->shape, false, bytes);
  if (const auto* o = std::get_if<op::AttentionBackward>(&operation))
    return attention_of(o->shape, true, bytes);
  if (const auto* o = std::get_if<op::NormBackward>(&operation)) work.shape[1] = o->weight.count;
  if (const auto* o = std::get_if<op::Norm>(&operation)) work.shape[1] = o->weight.count;
  if (const auto* o = std::get_if<op::ColumnSum>(&operation)) work.shape[1] = o->out.count;
  return Computation{name_of(operation), work};
}

Transfer transfer_of(const Program& program, const Op& operation) {
  Transfer transfer;
  for_each_operand(operation, [&](const Tensor& tensor, bool) {
    transfer.bytes = std::max(transfer.bytes, real(tensor.bytes()));
  });
  if (std::holds_alternative<op::AllReduce>(operation)) transfer.exchange = Exchange::all_reduce;
  if (std::holds_alternative<op::AllGather>(operation)) transfer.exchange = Exchange::all_gather;
  if (std::holds_alternative<op::ReduceScatter>(operation))
    transfer.exchange = Exchange::reduce_scatter;
  if (std::holds_alternative<op::AllToAll>(operation)) transfer.exchange = Exchange::all_to_all;
  if (const auto group = group_of(operation); group && transfer.exchange != Exchange::message)
    transfer.ranks = static_cast<int>(program.members(*group).size());
  return transfer;
}

double CostModel::nominal_ms(const Workload& workload) const {
  const double tflops = dtype_ == DType::bf16 ? hardware_.bf16_tflops : hardware_.fp32_tflops;
  return hardware_.launch_us / 1e3 + workload.flops / (tflops * hardware_.matrix_efficiency * 1e9) +
         workload.bytes / (hardware_.memory_gb_per_s * hardware_.memory_efficiency * 1e6);
}

double CostModel::computation_ms(const Computation& computation) {
  // The part of the data sheet's gain that an H100 reaches at its power cap.
  constexpr double kFp8Efficiency = 0.75;
  Workload work = computation.workload;
  if (computation.fp8) work.flops /= 1 + std::max(0.0, hardware_.fp8_speedup - 1) * kFp8Efficiency;
  const double ms =
      nominal_ms(work) * (hardware_.gpu && dtype_ == DType::bf16 ? computation.gpu_slowdown : 1);
  if (hardware_.timings.empty() || dtype_ != hardware_.timed_dtype) return ms;
  const auto [known, is_new] = scales_.try_emplace({work.shape, computation.kind}, 1);
  if (const auto timed =
          is_new ? hardware_.timings.find(computation.kind) : hardware_.timings.end();
      timed != hardware_.timings.end()) {
    // Shapes within about half an octave count alike, which evens out one timing's noise.
    constexpr double kNear = 0.3;
    double weights = 0;
    double logarithms = 0;
    for (const Timing& timing : timed->second) {
      const double weight = std::pow(squared_distance(work, timing.workload) + kNear, -3);
      weights += weight;
      logarithms += weight * std::log(timing.us / 1e3 / nominal_ms(timing.workload));
    }
    known->second = std::exp(logarithms / weights);
  }
  return known->second * ms;
}

double CostModel::transfer_ms(const Transfer& transfer, int on_node) const {
  return hardware_.links(ranks_per_node_).transfer_ms(transfer, on_node);
}

double CostModel::offloaded_ms(const Program& program, const Op& operation) const {
  // The driver passes pageable memory through a buffer of its own, on one thread.
  constexpr double kPageableGbPerS = 10;
  if (const auto* copy = std::get_if<op::Copy>(&operation)) {
    const MemorySpace space =
        std::max(program.buffers[copy->from.buffer].space, program.buffers[copy->to.buffer].space);
    const double gb_per_s = space == MemorySpace::host && hardware_.gpu
                                ? std::min(kPageableGbPerS, hardware_.link_gb_per_s)
                                : hardware_.link_gb_per_s;
    return hardware_.launch_us / 1e3 + real(copy->to.bytes()) / (gb_per_s * 1e6);
  }
  const auto* update = std::get_if<op::HostAdamW>(&operation);
  if (update == nullptr) return 0;
  // The copies beside it draw on the same memory.
  return real(update->traffic_bytes() + update->grad.bytes() + update->weight.bytes()) /
         (hardware_.host_gb_per_s * 1e6);
}

int CostModel::parties_on_node(const Program& program, const Op& operation) const {
  const int node = program.rank / ranks_per_node_;
  return std::visit(
      [&]<class Body>(const Body& body) {
        if constexpr (requires { body.peer; }) {
          return program.members(body.group)[body.peer] / ranks_per_node_ == node ? 2 : 1;
        } else if constexpr (std::is_same_v<Body, op::SendReceive>) {
          // Every rank waits for the slowest link.
          const std::vector<int>& ranks = program.members(body.group);
          return ranks.front() / ranks_per_node_ == ranks.back() / ranks_per_node_ ? 2 : 1;
        } else if constexpr (op::Communication<Body>) {
          const std::vector<int>& ranks = program.members(body.group);
          return static_cast<int>(std::ranges::lower_bound(ranks, (node + 1) * ranks_per_node_) -
                                  std::ranges::lower_bound(ranks, node * ranks_per_node_));
        }
        return 1;
      },
      operation);
}

std::vector<double> CostModel::step_ms(const Program& program,
                                       std::span<const double> measured_ms) {
  std::vector<double> times(program.step.size());
  for (std::size_t i = 0; i < times.size(); ++i) {
    const Instruction& instruction = program.step[i];
    if (const auto computation = computation_at(program.step, i)) {
      const double ms = measured_ms.empty()
                            ? computation_ms(*computation)
                            : measured_ms[i] + (instruction.paired ? measured_ms[i + 1] : 0);
      const bool beside = instruction.stream != Stream::main;
      times[i] = std::max(0.0, ms - (beside ? hardware_.overlap_gain_us / 1e3 : 0));
    } else if (is_offloaded(instruction.op)) {
      times[i] = measured_ms.empty() ? offloaded_ms(program, instruction.op) : measured_ms[i];
    } else if (group_of(instruction.op)) {
      times[i] = transfer_ms(transfer_of(program, instruction.op),
                             parties_on_node(program, instruction.op));
    }
  }
  return times;
}

std::vector<double> instruction_ms(const Json& timeline, double step_ms) {
  constexpr double kLongestClockMs = 0.003;
  std::vector<double> times = lengths_ms(timeline);
  const auto total = [&] { return std::reduce(times.begin(), times.end()); };
  const auto timed = std::ranges::count_if(times, [](double ms) { return ms > 0; });
  if (timed == 0) return times;
  const double clock_ms = std::clamp((total() - step_ms) / real(timed), 0.0, kLongestClockMs);
  for (double& ms : times) ms = std::max(ms - clock_ms, ms / 4);
  // What is left is the difference between that one step and the usual one.
  const double scale = step_ms / total();
  for (double& ms : times) ms *= scale;
  return times;
}

std::vector<double> overlapped_instruction_ms(const Json& timeline, double step_ms) {
  std::vector<double> times = lengths_ms(timeline);
  const double timed_ms = std::ranges::max(timeline.get<std::vector<double>>()) / 1e6;
  for (double& ms : times) ms *= step_ms / timed_ms;
  return times;
}

}  // namespace parorch
