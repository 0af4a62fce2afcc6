#include "orchestrator/plan/calibration.hpp"

#include <algorithm>

#include "orchestrator/record/speed.hpp"

namespace parorch {
namespace {

/// By size.
std::map<double, std::pair<Transfer, std::vector<double>>> transfer_times(
    std::span<const TimedStep> ranks, Exchange exchange) {
  std::map<double, std::pair<Transfer, std::vector<double>>> times;
  const bool message = exchange == Exchange::message;
  for (const TimedStep& rank : ranks) {
    std::map<double, std::size_t> turns;
    for (std::size_t i = 0; i < rank.ms.size(); ++i) {
      const Op& operation = rank.program.step[i].op;
      // A send may end as soon as its bytes are buffered.
      if (!group_of(operation) || std::holds_alternative<op::Send>(operation)) continue;
      const Transfer transfer = transfer_of(rank.program, operation);
      if (transfer.exchange != exchange || group_of(operation) == Group::tensor) continue;
      auto& [known, ms] = times[transfer.bytes];
      known = transfer;
      // Most receives wait for their sender's computation, so only the shortest of all counts.
      const std::size_t turn = message ? 0 : turns[transfer.bytes]++;
      if (turn == ms.size()) ms.push_back(rank.ms[i]);
      ms[turn] = std::min(ms[turn], rank.ms[i]);
    }
  }
  return times;
}

}  // namespace

void add_timings(Hardware& hardware, const TimedStep& step) {
  using Key = std::tuple<std::string_view, std::array<std::int64_t, 3>, double>;
  std::map<Key, std::pair<Workload, std::vector<double>>> alike;
  for (std::size_t i = 0; i < step.ms.size(); ++i) {
    const auto computation = computation_at(step.program.step, i);
    if (!computation || computation->fp8) continue;
    const Workload& work = computation->workload;
    auto& [known, ms] = alike[{computation->kind, work.shape, work.bytes}];
    known = work;
    ms.push_back(step.ms[i] + (step.program.step[i].paired ? step.ms[i + 1] : 0));
  }
  for (const auto& [key, timed] : alike) {
    if (const double ms = quantile(timed.second, 0.5); ms > 0)
      hardware.timings[std::string(std::get<0>(key))].push_back({timed.first, ms * 1e3});
  }
}

void fit_rates(Hardware& hardware) {
  double tflops = 0;
  for (const Timing& timing : hardware.timings.at("matmul-nn"))
    tflops = std::max(tflops, timing.workload.flops / timing.us / 1e6);
  // The rate of the type that was not timed keeps its proportion.
  double& timed = hardware.timed_dtype == DType::bf16 ? hardware.bf16_tflops : hardware.fp32_tflops;
  const double scale = tflops / timed;
  hardware.bf16_tflops *= scale;
  hardware.fp32_tflops *= scale;
  // Smaller updates fit the caches.
  const Timing& update = *std::ranges::max_element(
      hardware.timings.at("adamw"), {}, [](const Timing& t) { return t.workload.bytes; });
  hardware.memory_gb_per_s = update.workload.bytes / update.us / 1e3;
  hardware.matrix_efficiency = hardware.memory_efficiency = 1;
}

void fit_host(Hardware& hardware, const TimedStep& step) {
  double update_bytes = 0;
  double update_ms = 0;
  double copy_bytes = 0;
  double copy_ms = 0;
  for (std::size_t i = 0; i < step.ms.size(); ++i) {
    const Op& operation = step.program.step[i].op;
    if (const auto* update = std::get_if<op::HostAdamW>(&operation)) {
      update_bytes += static_cast<double>(update->traffic_bytes());
      update_ms += step.ms[i];
    } else if (const auto* copy = std::get_if<op::Copy>(&operation)) {
      copy_bytes += static_cast<double>(copy->to.bytes());
      copy_ms += step.ms[i];
    }
  }
  hardware.host_gb_per_s = update_bytes / update_ms / 1e6;
  hardware.link_gb_per_s = copy_bytes / copy_ms / 1e6;
}

int shared_adapters(const Wire& alone, const Wire& together, int on_node) {
  // Ranks with an adapter each still slow each other a little.
  constexpr double kUnshared = 0.8;
  const double share = together.gb_per_s / alone.gb_per_s;
  return share > kUnshared ? 0 : std::max(1, static_cast<int>(std::lround(share * on_node)));
}

Wire fit_wire(std::span<const TimedStep> ranks, Exchange exchange, double latency_us) {
  const auto times = transfer_times(ranks, exchange);
  const auto& [small, small_times] = times.begin()->second;
  const auto& [large, large_times] = times.rbegin()->second;
  const double large_us = quantile(large_times, 0.5) * 1e3;
  if (times.size() > 1) {
    const double small_us = quantile(small_times, 0.5) * 1e3;
    const double slope = (large_us - small_us) / (large.sent_bytes() - small.sent_bytes());
    latency_us = (small_us - slope * small.sent_bytes()) / small.hops();
  }
  latency_us = std::clamp(latency_us, 0.0, large_us / 2 / large.hops());
  return {latency_us, large.sent_bytes() / (large_us - latency_us * large.hops()) / 1e3};
}

}  // namespace parorch
