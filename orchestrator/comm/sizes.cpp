#include "orchestrator/comm/sizes.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch::comm {
namespace {

constexpr std::array kUnits = {"B", "KB", "MB", "GB"};

}  // namespace

std::int64_t read_size(const std::string& text) {
  constexpr double kMostBytes = 1e12;
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  std::string unit = lower_case(end);
  std::erase(unit, ' ');
  for (std::size_t i = 0; i < kUnits.size(); ++i) {
    const std::string letter = i == 0 ? "" : lower_case(kUnits.at(i)).substr(0, 1);
    const double bytes = std::ldexp(number, 10 * static_cast<int>(i));
    const bool matches = unit == letter || unit == letter + "b" || unit == letter + "ib";
    if (matches && bytes >= 1 && bytes <= kMostBytes) return std::llround(bytes);
  }
  throw InputError(
      fmt::format("must be a size such as 4096, 100KB or 1GB, up to 900GB, not \"{}\"", text));
}

std::string format_size(std::int64_t bytes) {
  std::size_t unit = 0;
  auto number = static_cast<double>(bytes);
  for (; number >= 1024 && unit + 1 < kUnits.size(); ++unit) number /= 1024;
  return fmt::format("{:.4g} {}", number, kUnits.at(unit));
}

std::vector<std::int64_t> read_sizes(const std::string& text) {
  std::vector<std::int64_t> sizes;
  for (const std::string& item : split(text, ',')) {
    const std::vector<std::string> range = split(item, ':');
    if (range.empty() || range.size() > 3 ||
        read_size(range[0]) > read_size(range[range.size() > 1]))
      throw InputError("must be SIZE, or LEAST:MOST[:FACTOR] such as 1KB:1GB, not " + item);
    const auto factor = range.size() == 3 ? read_integer(range[2], 2, 1 << 20) : 2;
    for (std::int64_t bytes = read_size(range[0]); bytes <= read_size(range[range.size() > 1]);
         bytes *= static_cast<std::int64_t>(factor))
      sizes.push_back(bytes);
  }
  if (sizes.empty()) throw InputError("is empty");
  return sizes;
}

}  // namespace parorch::comm
