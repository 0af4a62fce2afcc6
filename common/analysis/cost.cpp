#include "common/analysis/cost.hpp"

#include <algorithm>
#include <cmath>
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

/// Operands that are read and written count twice, and tables only for the rows that are used.
double traffic_bytes(const Op& operation) {
  if (const auto* embed = std::get_if<op::Embed>(&operation)) return 2 * real(embed->out.bytes());
  if (const auto* back = std::get_if<op::EmbedBackward>(&operation))
    return 3 * real(back->grad_out.bytes());
  if (const auto* copy = std::get_if<op::CopyMatrix>(&operation))
    return real(copy->rows * copy->columns * (size_of(copy->from.type) + size_of(copy->to.type)));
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
  if (const auto* o = std::get_if<op::CrossEntropy>(&operation)) again(o->logits);
  return bytes;
}

Computation matmul_of(const op::Matmul& matmul, const Op* then) {
  Workload work{{matmul.m, matmul.n, matmul.k},
                2 * real(matmul.m) * real(matmul.n) * real(matmul.k),
                real(matmul.addend.bytes() + matmul.gelu.bytes())};
  if (then != nullptr) {
    work.bytes += traffic_bytes(*then);
    return {std::holds_alternative<op::AdamW>(*then) ? "matmul+adamw" : "matmul+gelu-backward",
            work};
  }
  if (matmul.gelu) return {"matmul+gelu", work};
  if (matmul.transpose_a) return {"matmul-tn", work};
  return {matmul.transpose_b ? "matmul-nt" : "matmul-nn", work};
}

/// The causal half, or the window, of so many `matmuls`, which reach about two thirds of a plain
/// one's rate because of the softmax between them.
Workload attention_of(const op::AttentionShape& shape, int matmuls, double bytes) {
  constexpr double kSoftmaxCost = 1.5;
  const std::int64_t heads = std::int64_t{shape.batch} * shape.heads;
  const double area = real(heads) * shape.keys_seen() * (2.0 * shape.seq - shape.keys_seen());
  return {
      {heads, shape.seq, shape.head_dim}, kSoftmaxCost * matmuls * area * shape.head_dim, bytes};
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

std::optional<Computation> computation_at(const std::vector<Instruction>& step, std::size_t index) {
  const Op& operation = step[index].op;
  if ((index > 0 && step[index - 1].paired) || std::holds_alternative<op::Join>(operation) ||
      group_of(operation) || is_offloaded(operation)) {
    return std::nullopt;
  }
  if (const auto* matmul = std::get_if<op::Matmul>(&operation))
    return matmul_of(*matmul, step[index].paired ? &step[index + 1].op : nullptr);
  const double bytes = traffic_bytes(operation);
  Workload work{{std::max<std::int64_t>(1, std::llround(bytes)), 1, 1}, 0, bytes};
  if (const auto* o = std::get_if<op::Attention>(&operation))
    work = attention_of(o->shape, 2, bytes);
  if (const auto* o = std::get_if<op::AttentionBackward>(&operation))
    work = attention_of(o->shape, 5, bytes);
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
  const Workload& work = computation.workload;
  if (hardware_.timings.empty() || dtype_ != hardware_.timed_dtype) return nominal_ms(work);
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
  return known->second * nominal_ms(work);
}

double CostModel::transfer_ms(const Transfer& transfer, int on_node) const {
  return hardware_.links().transfer_ms(transfer, on_node);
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
