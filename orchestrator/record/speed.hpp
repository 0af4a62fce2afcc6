// From the steps that ranks reported to a record's figures of speed.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "orchestrator/group/group.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

/// There must be a value.
double quantile(std::vector<double> values, double fraction);

/// One of a config's repeats.
struct Round {
  std::vector<GroupOutcome> copies;   ///< Side by side; usually one.
  std::optional<GroupOutcome> alone;  ///< With several copies: one by itself, just before them.
};

/// By number: the time of the slowest rank, the loss and norm of the first that gave one. A value
/// that is not finite wins, so that one rank's divergence shows.
std::map<int, protocol::Step> group_steps(const GroupOutcome& group);

/// The group must have a timed step.
double median_step_ms(const GroupOutcome& group, int warmup);

/// Steps a second of copies that ran side by side, counted while all were in their timed steps. If
/// that was too short a time to tell, from the first one's start to the last one's end.
std::optional<double> joint_steps_per_s(const std::vector<GroupOutcome>& copies, int warmup);

/// Turns the times of a group's timed steps into the samples of `step_ms`.
using Sampler = std::function<std::vector<double>(const std::vector<double>& step_ms)>;

/// Sets `step_ms`, and with `samples_per_step` also `throughput_samples_per_sec`, `repeats` and,
/// for several copies, `concurrency`. Leaves what cannot be known as it is.
void add_speed(TrainingRecord& record, const std::vector<Round>& rounds, int warmup,
               std::optional<double> samples_per_step, const Sampler& sampler = {});

/// A note for a record whose measured steps vary too much to rank it by.
std::optional<std::string> noise_warning(const TrainingRecord& record);

}  // namespace parorch
