#include "orchestrator/compare/phrases.hpp"

#include <fmt/format.h>

#include <cmath>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"

namespace parorch::compare {

std::string format_time(double ms) {
  const double size = std::abs(ms);
  if (size >= 999'500) return format_count(ms / 1e3) + " s";
  if (size >= 999.5) return fmt::format("{:.3g} s", ms / 1e3);
  if (size >= 0.09995 || size < 1e-6) return fmt::format("{:.3g} ms", size < 1e-6 ? 0 : ms);
  return fmt::format("{:.3g} us", ms * 1e3);
}

std::string format_delta(double ms) { return (ms >= 1e-6 ? "+" : "") + format_time(ms); }

std::string format_count(double count) {
  if (std::abs(count) < 100) return fmt::format("{:.3g}", count);
  std::string digits = fmt::format("{:.0f}", std::abs(count));
  for (auto place = std::ssize(digits) - 3; place > 0; place -= 3) digits.insert(place, ",");
  return (count < 0 ? "-" : "") + digits;
}

std::string format_tally(const Tally& tally) {
  if (tally.calls <= 0) return format_time(tally.ms);
  return format_count(tally.calls) + " x " + format_time(tally.own_ms / tally.calls);
}

std::string short_name(const std::string& name, std::size_t width) {
  return shortened(quotable(name), width);
}

std::string describe(const Change& change, bool may_be_cut_off) {
  if (!change.matched()) {
    return fmt::format("{} in {}, {} in {}", format_tally(change.a ? *change.a : *change.b),
                       change.a ? "A" : "B", may_be_cut_off ? "not listed" : "none",
                       change.a ? "B" : "A");
  }
  const Tally& a = *change.a;
  const Tally& b = *change.b;
  std::string text = fmt::format("{} in A and {} in B", format_tally(a), format_tally(b));
  if (a.calls > 0 && format_count(a.calls) == format_count(b.calls)) {
    const std::string calls = format_count(a.calls);
    text = fmt::format("{} in A and {} in B",
                       calls == "1" ? format_time(a.own_ms)
                                    : fmt::format("the same {} calls take {} each", calls,
                                                  format_time(a.own_ms / a.calls)),
                       format_time(b.own_ms / b.calls));
  }
  const double ms = change.delta_ms();
  const bool partly_hidden = std::abs(b.own_ms - a.own_ms - ms) > 0.1 * std::abs(ms);
  return fmt::format("{}, {} {}{}", text, format_time(std::abs(ms)), ms < 0 ? "less" : "more",
                     partly_hidden ? " that no other work hides" : "");
}

std::string describe(const Cause& cause, const Comparison& comparison) {
  constexpr std::size_t kMostItems = 3;
  std::vector<std::string> parts;
  for (const Change& item : cause.items()) {
    const bool minor = std::abs(item.delta_ms()) < 0.1 * std::abs(cause.delta_ms());
    if (parts.size() == kMostItems || (minor && !parts.empty())) break;
    parts.push_back(short_name(item.name) + ": " + describe(item, has_table(comparison)));
  }
  if (!parts.empty()) return joined(parts, "; ");
  return fmt::format("{} in A and {} in B", format_time(cause.a_ms), format_time(cause.b_ms));
}

bool has_table(const Comparison& comparison) {
  return comparison.a.source == Source::table || comparison.b.source == Source::table;
}

}  // namespace parorch::compare
