#include "worker/rank/steps.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/analysis/breakdown.hpp"
#include "common/data/tokens.hpp"
#include "common/protocol/expert_counts.hpp"
#include "common/train/mesh.hpp"
#include "common/train/step_kinds.hpp"
#include "worker/rank/binding.hpp"
#include "worker/rank/fault.hpp"
#include "worker/rank/inspection.hpp"

namespace parorch {
namespace {

/// How many steps to add towards `duration`. Ranks must stop after the same step, so the first
/// decides for all; and in growing stretches, since the pace of a few steps says little.
int further_steps(Rank& rank, int timed_steps, double timed_ms) {
  const std::string key = fmt::format("the steps after {}", timed_steps);
  if (rank.seat.rank == 0) {
    const double left = (rank.config.duration_s * 1e3 - timed_ms) / timed_ms * timed_steps;
    const double most = std::min(4.0 * timed_steps, 1e6);
    rank.peers.put(key, std::to_string(std::lround(std::clamp(std::ceil(left), 0.0, most))));
  }
  return std::stoi(rank.peers.get(key));
}

void report_timeline(Rank& rank, const StepInput& input) {
  rank.heartbeat.enter("profile");
  const std::vector<Span> spans = rank.backend->time_step(input);
  rank.link.send(protocol::Report{{{"breakdown", break_down(rank.program, spans)}}});
  if (!rank.job.contains(protocol::kTimelineKey)) return;
  Json times = Json::array();
  for (const Span& span : spans) {
    for (const double ms : {span.start_ms, span.end_ms}) times.push_back(std::llround(ms * 1e6));
  }
  rank.link.send(protocol::Report{{{protocol::kTimelineKey, times}}});
}

}  // namespace

StepInput step_input(const Config& config, int step, double lr, std::vector<std::int32_t> tokens) {
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, step + 1)));
  };
  return {std::move(tokens),
          {static_cast<float>(lr), correction(op::AdamW::kBeta1), correction(op::AdamW::kBeta2)},
          step_kinds_of(config, step)};
}

void report_step(Rank& rank, int step, const StepResult& result) {
  const double norm = std::sqrt(static_cast<double>(result.grad_squares));
  rank.link.send(protocol::Step{step, result.ms, result.loss, norm});
  const bool made_up = rank.job.contains(protocol::kProjectedRankKey);
  if (made_up || (std::isfinite(result.loss) && std::isfinite(norm))) return;
  // Every rank has these totals. One that left first would cut off those still receiving them.
  rank.peers.barrier("the end");
  rank.link.fail(
      {.status = Status::diverged,
       .message = fmt::format("the loss is {:.4g} and the gradient norm {:.4g} in step {}",
                              std::abs(result.loss), std::abs(norm), step),
       .hint = "lower --lr or set --clip; if one rank trains where this layout does not, "
               "run `parorch verify` with the same keys",
       .shared = true});
}

void report_expert_counts(Rank& rank) {
  const Program& program = rank.program;
  // Tensor-parallel ranks have the same tokens, and a projected rank routes made-up values.
  if (program.expert_counts.empty() || Mesh(rank.config, program.rank).tensor().index != 0 ||
      rank.job.contains(protocol::kProjectedRankKey)) {
    return;
  }
  Json layers = Json::array();
  for (const auto& [layer, tensor] : program.expert_counts) {
    std::vector<float> counts(tensor.count);
    rank.backend->read(tensor, counts.data());
    const auto dropped = counts.begin() + tensor.count / 2;
    layers.push_back({{"layer", layer},
                      {"chosen", std::vector<std::int64_t>(counts.begin(), dropped)},
                      {"dropped", std::llround(std::accumulate(dropped, counts.end(), 0.0))}});
  }
  rank.link.send(protocol::Report{{{protocol::kExpertCountsKey, layers}}});
}

void run_steps(Rank& rank) {
  const LaunchingThread narrowed;
  const Config& config = rank.config;
  Backend& backend = *rank.backend;
  const TokenSource tokens(config, rank.model.vocab);
  const auto input = [&](int step) {
    return step_input(config, step, config.lr, tokens.batch(step, rank.program.samples));
  };
  const bool by_clock = config.duration_s > 0;
  int steps = config.warmup + (by_clock ? 1 : config.steps);
  if (config.fault) steps = std::max(steps, config.fault->step + 1);
  const auto faulty = [&](int step) { return config.fault && config.fault->step == step; };
  const bool verifying = rank.job.contains(protocol::kDigestsKey);
  const auto inspected = [&](int step) { return verifying && (step == 0 || step == steps - 1); };
  const auto queueable = [&](int step) {
    return step < steps && !faulty(step) && !inspected(step);
  };

  std::vector<protocol::Digest> digests;
  int next = 0;  // The first step that has not been started.
  double timed_ms = 0;
  for (int step = 0; step < steps; ++step) {
    rank.heartbeat.enter(step < config.warmup ? "warmup" : "train", step);
    StepResult result;
    if (faulty(step)) {
      result = run_faulty_step(rank, input(next++));
    } else if (inspected(step)) {
      digests.push_back({step});
      result = run_inspected_step(rank, input(next++), digests.back());
    } else {
      while (next < step + 2 && queueable(next)) backend.launch(input(next++));
      result = backend.collect();
    }
    report_step(rank, step, result);
    if (step >= config.warmup) timed_ms += result.ms;
    if (by_clock && step + 1 == steps)
      steps += further_steps(rank, steps - config.warmup, timed_ms);
  }
  report_expert_counts(rank);
  if (verifying) {
    rank.link.send(protocol::Report{{{protocol::kDigestsKey, digests}}});
  } else if (!config.fault) {
    StepInput usual = input(steps);
    usual.step_kinds = usual_step_kinds(config);
    report_timeline(rank, usual);
  }
}

}  // namespace parorch
