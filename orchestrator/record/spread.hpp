// How far a figure moves from one measurement to the next.
#pragma once

#include <optional>
#include <vector>

#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

struct Spread {
  double median = 0;
  double low = 0;
  double high = 0;
  bool known = false;  ///< False for a single measurement.

  [[nodiscard]] Spread times(double factor) const {
    return {median * factor, low * factor, high * factor, known};
  }
  [[nodiscard]] double half_width() const { return (high - low) / 2; }
};

/// The middle half of eight values or more, and else their whole range. There must be a value.
Spread spread_of(const std::vector<double>& values);

/// The positive numbers of a list.
std::vector<double> positive_numbers(const List<double>& list);

/// `rate` with the relative spread of the `times` that it was computed from.

Spread rate_spread(double rate, const List<double>& times);

/// What a speed counts each second.
enum class Rate : std::uint8_t { samples, steps };

std::optional<double> rate_of(const TrainingRecord& record, Rate kind);

/// The speed of runs of one config: their median, with the spread between the fresh
/// groups or between the steps of the middle run, whichever reaches further. `records` are sorted
/// by speed. Nothing unless they ended ok with a speed.
std::optional<Spread> speed_of(const std::vector<const TrainingRecord*>& records,
                               Rate kind = Rate::samples);

}  // namespace parorch
