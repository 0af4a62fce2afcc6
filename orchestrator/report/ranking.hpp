// Which training records may be compared, and how they rank. Every table and figure reads this.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/spread.hpp"

namespace parorch::report {

/// A config's outcome. Records of one config that ended alike, as on several nodes, make one entry.
struct Entry {
  std::vector<const TrainingRecord*> records;  ///< Slowest first.
  std::string name;             ///< The layout, and the keys that tell it from its rivals.
  std::optional<Spread> speed;  ///< Of its block's `rate`.
  std::optional<Spread> ratio;  ///< To the winner's median.
  bool tie = false;             ///< With the winner, who has it too unless it stands alone.

  /// The one of middle speed.
  [[nodiscard]] const TrainingRecord& record() const { return *records[records.size() / 2]; }
  /// The record's, with "(predicted)" where nothing ran.
  [[nodiscard]] std::string outcome() const;
  [[nodiscard]] std::vector<std::string> hosts() const;
  /// For a script that accumulated gradients unasked, and so may have done more than its batch:
  /// its `ratio` if each backward pass took the size that the script was given.
  [[nodiscard]] std::optional<double> ratio_if_accumulated() const;
};

/// The layouts that did the same work.
struct Block {
  std::string model;
  std::string work;            ///< "global batch 16, seq 512".
  std::string settings;        ///< "engine parorch, 4 ranks, bf16, recompute none".
  std::vector<Entry> entries;  ///< Fastest first.
  Rate rate = Rate::samples;   ///< Steps where the batch is not known.
  /// How speeds are shown: commands' in tokens, where the batch and the sequence are known.
  std::string unit = "samples/s";
  double unit_factor = 1;
  std::string rank_unit = "tokens/s/GPU";  ///< "tokens/s/rank" unless each rank had its own GPU.
  std::string headline_unit;
  double headline_factor = 1;
  bool offloads = false;  ///< Some entry does.
  /// The entry that leads if each has its `ratio_if_accumulated`.
  std::size_t fastest_if_accumulated = 0;

  [[nodiscard]] std::optional<Spread> shown_speed(const Entry& entry) const {
    return entry.speed ? std::optional(entry.speed->times(unit_factor)) : std::nullopt;
  }
  /// For each GPU, or rank, where all entries have as many and the length is known; else as shown.
  [[nodiscard]] std::optional<Spread> headline_speed(const Entry& entry) const {
    return entry.speed ? std::optional(entry.speed->times(headline_factor)) : std::nullopt;
  }
  [[nodiscard]] std::optional<double> tokens_per_rank(const Entry& entry) const;
  [[nodiscard]] bool has_speed() const { return entries.front().speed.has_value(); }
  /// Null without a speed, and if another entry would beat the first by its `ratio_if_accumulated`.
  [[nodiscard]] const Entry* winner() const {
    return has_speed() && fastest_if_accumulated == 0 ? &entries.front() : nullptr;
  }
  /// How the winner stands to the others, as "1.24x as fast as zero3", or why none is certain.
  [[nodiscard]] std::string margin() const;
};

/// The blocks of one kind of machine, timing and optimizer, the smallest model first. A name means
/// the same keys in each.
struct RankingGroup {
  std::string machine;
  std::string timing;  ///< Empty where the records do not say.
  std::string caveat;  ///< What the times are not, if they are not plain measurements.
  bool zenflow = false;
  std::vector<Block> blocks;

  /// "NVIDIA H100, timing projected".
  [[nodiscard]] std::string title() const;
};

/// Real measurements first. It points into `records`.
std::vector<RankingGroup> rank(const TrainingRecords& records);

/// As recorded, or else as the model's name says.
double parameters_of(const TrainingRecord& record);

double global_batch(const TrainingRecord& record);

std::string engine_of(const TrainingRecord& record);

/// Of a record's `machine`.
std::vector<std::string> hosts_of(const Json& machine);

/// The GPU's name, or else the processor's. `gpu` is a training record's own field.
std::string device_of(const Json& machine, const std::string& gpu = "");

/// The `parorch run` of the entry's config, with a command's placeholders. Empty for a fine-tune,
/// and for a record without a config that this release reads.
std::string command_of(const Entry& entry);

}  // namespace parorch::report
