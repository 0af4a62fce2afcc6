#include "orchestrator/record/spread.hpp"

#include <algorithm>

#include "orchestrator/record/speed.hpp"

namespace parorch {

Spread spread_of(const std::vector<double>& values) {
  constexpr std::size_t kFewestForQuartiles = 8;
  const double tail = values.size() < kFewestForQuartiles ? 0 : 0.25;
  return {quantile(values, 0.5), quantile(values, tail), quantile(values, 1 - tail),
          values.size() > 1};
}

std::vector<double> positive_numbers(const List<double>& list) {
  std::vector<double> values;
  for (const Number& value : *list) {
    if (*value > 0) values.push_back(*value);
  }
  return values;
}

Spread rate_spread(double rate, const List<double>& times) {
  const std::vector<double> values = positive_numbers(times);
  if (values.empty()) return {rate, rate, rate};
  const Spread time = spread_of(values);
  return {rate, rate * (time.median / time.high), rate * (time.median / time.low), time.known};
}

std::optional<double> rate_of(const TrainingRecord& record, Rate kind) {
  if (kind == Rate::samples) return record.throughput_samples_per_sec.number();
  const double ms = record.step_ms->median.number().value_or(0);
  return ms > 0 ? std::optional(1e3 / ms) : std::nullopt;
}

std::optional<Spread> speed_of(const std::vector<const TrainingRecord*>& records, Rate kind) {
  std::vector<double> runs;
  std::vector<double> groups;
  for (const TrainingRecord* record : records) {
    const double rate = rate_of(*record, kind).value_or(0);
    if (rate <= 0 || record->status != Status::ok) return std::nullopt;
    runs.push_back(rate);
    const std::vector<double> repeats = positive_numbers(record->repeats->samples);
    if (repeats.size() < 2 || kind == Rate::steps) {
      groups.push_back(rate);
    } else {
      groups.insert(groups.end(), repeats.begin(), repeats.end());
    }
  }
  const Spread between = spread_of(groups);
  const Spread within =
      rate_spread(quantile(runs, 0.5), records[records.size() / 2]->step_ms->samples);
  return Spread{within.median, std::min(within.low, between.low),
                std::max(within.high, between.high), within.known || between.known};
}

}  // namespace parorch
