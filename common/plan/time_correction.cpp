#include "common/plan/time_correction.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/plan/estimate.hpp"

namespace parorch {
namespace {

using Factors = TimeCorrection::Factors;

// Standard deviations of logarithms: of each factor, of what they leave, and between two runs of
// one layout.
constexpr Factors kFactorSpreads = {0.25, 0.5, 1.0, 0.7, 0.5};
constexpr double kLayoutSpread = 0.05;
constexpr double kRunSpread = 0.015;

/// `logs` are the logarithms of the factors on each time.
Hardware slowed(Hardware hardware, const Factors& logs) {
  const auto [computation, inside, network, latency, host] = logs;
  for (double* rate : {&hardware.bf16_tflops, &hardware.fp32_tflops, &hardware.memory_gb_per_s})
    *rate /= std::exp(computation);
  for (auto& [kind, timings] : hardware.timings) {
    for (Timing& timing : timings) timing.us *= std::exp(computation);
  }
  // On a GPU the host launches ahead, and only the stack's own figures say when it falls behind.
  hardware.launch_us *= std::exp(hardware.gpu ? computation : host);
  for (const bool is_inside : {true, false}) {
    for (Wire& wire : is_inside ? hardware.inside_node : hardware.between_nodes) {
      wire.gb_per_s /= std::exp(is_inside ? inside : network);
      wire.latency_us *= std::exp(latency);
    }
  }
  hardware.nccl.nvls_gb_per_s /= std::exp(inside);
  hardware.pcie_gb_per_s /= std::exp(inside);
  hardware.nccl.network_step_us *= std::exp(latency);
  hardware.host_gb_per_s /= std::exp(host);
  return hardware;
}

std::vector<double> estimated_logs(std::span<const Config* const> layouts, const ModelSpec& model,
                                   const Hardware& hardware, const Factors& logs) {
  Stack stack = stack_of(*layouts.front());
  for (double* ms : {&stack.layer_host_ms, &stack.collective_host_ms, &stack.step_host_ms})
    *ms *= std::exp(logs.back());
  Config job = *layouts.front();
  job.stack_profile = std::make_shared<Stack>(std::move(stack));
  const Hardware changed = slowed(hardware, logs);
  Estimator estimator(job, model, changed);
  std::vector<double> times;
  times.reserve(layouts.size());
  for (const Config* layout : layouts)
    times.push_back(std::log(estimator.estimate(*layout).time.total()));
  return times;
}

/// 1 for the same layout, and falling as the degrees differ by more doublings.
double likeness(const Config& a, const Config& b) {
  const auto doublings = [](double x, double y) { return std::abs(std::log2(x / y)); };
  const auto differing = [](auto... differs) { return (static_cast<int>(differs) + ...); };
  const double degrees =
      doublings(a.tp, b.tp) + doublings(a.pp, b.pp) + doublings(a.cp, b.cp) + doublings(a.ep, b.ep);
  const double sizes =
      doublings(a.micro_batch, b.micro_batch) + doublings(a.virtual_stages, b.virtual_stages) +
      doublings(a.shard_group_size(), a.dp_cp() * 1.0 * b.shard_group_size() / b.dp_cp()) +
      doublings(a.ranks, b.ranks) + doublings(a.global_batch, b.global_batch) +
      doublings(a.seq, b.seq);
  const int kinds = differing(a.strategy != b.strategy && (a.shards() || b.shards()),
                              a.recompute != b.recompute, a.recompute_layers != b.recompute_layers,
                              a.sequence_parallel != b.sequence_parallel,
                              a.pipeline_schedule != b.pipeline_schedule, a.offload != b.offload);
  return std::exp(-0.4 * degrees - 0.25 * sizes - 0.2 * kinds - (a.model != b.model ? 1 : 0));
}

double covariance(const Config& a, const Factors& a_slopes, const Config& b,
                  const Factors& b_slopes, double layout_spread) {
  double sum = layout_spread * layout_spread * likeness(a, b);
  for (std::size_t i = 0; i < a_slopes.size(); ++i)
    sum += a_slopes.at(i) * b_slopes.at(i) * kFactorSpreads.at(i) * kFactorSpreads.at(i);
  return sum;
}

double inner(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// x with lower · x = values. Row i of `lower` has i + 1 elements.
std::vector<double> solve_lower(const std::vector<std::vector<double>>& lower,
                                std::vector<double> values) {
  for (std::size_t i = 0; i < lower.size(); ++i)
    values[i] = (values[i] - inner(std::span(lower[i]).first(i), values)) / lower[i][i];
  return values;
}

}  // namespace

TimeCorrection::TimeCorrection(const Hardware& hardware, std::span<const Measurement> measurements)
    : hardware_(hardware) {
  for (const Measurement& each : measurements) {
    if (!each.step_ms) continue;
    const double predicted_ms = predict_in_stack(each.config, *each.model, hardware).time.step_ms;
    runs_.push_back({&each, std::log(*each.step_ms / predicted_ms), {}, kRunSpread});
  }
  // A model that is far off on the whole is less to be trusted on the differences too.
  std::vector<double> sizes = {0};
  for (const Run& run : runs_) sizes.push_back(std::abs(run.error));
  std::ranges::sort(sizes);
  layout_spread_ = std::max(kLayoutSpread, sizes[sizes.size() / 2] / 4);
  // Gauss-Newton, since slower links or a slower host show only once they no longer hide.
  constexpr int kIterations = 8;
  constexpr double kLongestMove = 0.7;
  for (int iteration = 0; !runs_.empty(); ++iteration) {
    respond_to_factors();
    solve();
    if (iteration == kIterations) break;
    for (std::size_t i = 0; i < kFactors; ++i) {
      double best = 0;
      for (std::size_t r = 0; r < runs_.size(); ++r)
        best += kFactorSpreads.at(i) * kFactorSpreads.at(i) * runs_[r].response.slopes.at(i) *
                weights_[r];
      logs_.at(i) += std::clamp(0.7 * (best - logs_.at(i)), -kLongestMove, kLongestMove);
    }
    // A run that nothing explains, such as one beside a bad node, must not drag the factors along.
    for (Run& run : runs_) {
      const double excess = std::abs(run.error - run.response.change) - 2 * layout_spread_;
      if (iteration >= kIterations / 2) run.noise = kRunSpread + std::max(0.0, excess) / 4;
    }
  }
}

std::vector<TimeCorrection::Response> TimeCorrection::responses(
    std::span<const Config* const> layouts, const ModelSpec& model) const {
  // Wide, so that a cost that is just hidden has some slope.
  constexpr double kStep = 0.3;
  const std::vector<double> plain = estimated_logs(layouts, model, hardware_, {});
  const std::vector<double> now = estimated_logs(layouts, model, hardware_, logs_);
  std::vector<Response> found(layouts.size());
  for (std::size_t factor = 0; factor < kFactors; ++factor) {
    Factors moved = logs_;
    moved.at(factor) += kStep;
    const std::vector<double> then = estimated_logs(layouts, model, hardware_, moved);
    for (std::size_t i = 0; i < found.size(); ++i) {
      found[i].change = now[i] - plain[i];
      found[i].slopes.at(factor) = (then[i] - now[i]) / kStep;
    }
  }
  return found;
}

void TimeCorrection::respond_to_factors() {
  for (auto first = runs_.begin(); first != runs_.end();) {
    const Measurement& job = *first->measurement;
    const auto end = std::find_if_not(first, runs_.end(), [&](const Run& run) {
      return job.is_of_job(run.measurement->config) &&
             job.config.nodes == run.measurement->config.nodes;
    });
    std::vector<const Config*> layouts;
    for (auto run = first; run != end; ++run) layouts.push_back(&run->measurement->config);
    for (const Response& response : responses(layouts, *job.model)) (first++)->response = response;
  }
}

void TimeCorrection::solve() {
  cholesky_.clear();
  std::vector<double> errors;
  for (const Run& run : runs_) {
    const auto with = [&](const Run& other) {
      return covariance(run.measurement->config, run.response.slopes, other.measurement->config,
                        other.response.slopes, layout_spread_);
    };
    std::vector<double> row;
    row.reserve(cholesky_.size() + 1);
    for (std::size_t i = 0; i < cholesky_.size(); ++i) row.push_back(with(runs_[i]));
    row = solve_lower(cholesky_, std::move(row));
    row.push_back(std::sqrt(std::max(0.0, with(run) - inner(row, row)) + run.noise * run.noise));
    cholesky_.push_back(std::move(row));
    // As if the time were linear in the factors' logarithms, and those were 0.
    errors.push_back(run.error - run.response.change + inner(run.response.slopes, logs_));
  }
  weights_ = solve_lower(cholesky_, std::move(errors));
  for (std::size_t i = weights_.size(); i-- > 0;) {
    weights_[i] /= cholesky_[i][i];
    for (std::size_t j = 0; j < i; ++j) weights_[j] -= cholesky_[i][j] * weights_[i];
  }
}

std::vector<TimeCorrection::Posterior> TimeCorrection::beliefs(
    std::span<const PlannedLayout> layouts, const ModelSpec& model) const {
  std::vector<const Config*> configs;
  configs.reserve(layouts.size());
  for (const PlannedLayout& layout : layouts) configs.push_back(&layout.config);
  std::vector<Posterior> found;
  found.reserve(layouts.size());
  for (const auto& [change, slopes] : responses(configs, model)) {
    const auto& [config, prediction] = layouts[found.size()];
    std::vector<double> shared;
    shared.reserve(runs_.size());
    for (const Run& run : runs_)
      shared.push_back(
          covariance(config, slopes, run.measurement->config, run.response.slopes, layout_spread_));
    const double correction = change - inner(slopes, logs_) + inner(shared, weights_);
    const std::vector<double> known = solve_lower(cholesky_, std::move(shared));
    const double variance =
        covariance(config, slopes, config, slopes, layout_spread_) - inner(known, known);
    found.push_back({prediction.time.step_ms * std::exp(correction),
                     std::sqrt(std::max(0.0, variance) + kRunSpread * kRunSpread)});
  }
  return found;
}

TimeCorrection::Factors TimeCorrection::factors() const {
  Factors factors = logs_;
  for (double& factor : factors) factor = std::exp(factor);
  return factors;
}

}  // namespace parorch
