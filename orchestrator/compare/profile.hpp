// One side of a comparison, in the same terms whatever it was read from.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/analysis/category.hpp"

namespace parorch::compare {

struct Tally {
  double calls = 0;   ///< 0 if they were not counted.
  double ms = 0;      ///< What counts: time that other work hides is left out.
  double own_ms = 0;  ///< From start to end, hidden or not.
  double volume = 0;  ///< What collectives carried, in the source's unit.

  void add(const Tally& other, double weight = 1) {
    calls += weight * other.calls;
    ms += weight * other.ms;
    own_ms += weight * other.own_ms;
    volume += weight * other.volume;
  }
};
using Tallies = std::map<std::string, Tally>;

/// Names of idle time.
inline constexpr const char* kBubble = "waiting for other stages";
inline constexpr const char* kLoader = "in the data loader";
inline constexpr const char* kOutside = "outside any operator";
inline constexpr const char* kInOperators = "in operators on the host";

/// A category's time, and two views of it that must never be added.
struct CategoryTime {
  double ms = 0;
  Tallies kernels;    ///< Kernels, collectives, our operations; of idle time, its gaps.
  Tallies operators;  ///< What launched them; of idle time, what the host did.
};

struct RankTimes {
  int rank = 0;
  std::string host;
  std::array<CategoryTime, kCategoryNames.size()> parts;
  double bubble_ms = 0;  ///< The idle time in which it waits for other ranks.

  CategoryTime& operator[](Category category) {
    return parts.at(static_cast<std::size_t>(category));
  }
  const CategoryTime& operator[](Category category) const {
    return parts.at(static_cast<std::size_t>(category));
  }
  [[nodiscard]] double sum_ms() const {
    double sum = 0;
    for (const CategoryTime& part : parts) sum += part.ms;
    return sum;
  }
};

/// What a fact can explain.
enum class Topic : std::uint8_t {
  work,
  precision,
  binding,
  device,
  health,
  transport,
  setting,
  version,
  place
};

struct Fact {
  Topic topic = Topic::setting;
  std::string name;
  std::string value;
  bool unset_if_absent = false;  ///< Else a side that lacks it is taken not to know it.
  double tolerance = 0;          ///< For a reading: how far its leading number may be off, of 1.
  std::string flag;              ///< That sets it so, if there is one.
};

/// The compute capabilities, times ten, of the GPUs that would run a profile's kernels.
struct Generations {
  int least = 0;
  int most = 9999;
};

enum class Source : std::uint8_t { record, trace, table, collectives, hardware };

struct Profile {
  Source source = Source::record;
  std::string name;
  std::string clock;  ///< What `total_ms` is, to follow a time: "a step", "of GPU time".
  double total_ms = 0;
  double noise_below = 0;  ///< How far its spread reaches, of 1, where samples tell.
  double noise_above = 0;
  /// What `total_ms` achieved, in `work_unit`s; 0 if that is not known.
  double work = 0;
  std::string work_unit;
  bool on_gpu = false;
  std::vector<RankTimes> ranks;   ///< Empty if only the total is known.
  int nodes = 0;                  ///< 0 if it is not known.
  int world_size = 0;             ///< Likewise.
  std::optional<double> wall_ms;  ///< Of a table: its steps' time on the host,
  double loader_ms = 0;           ///< and its data loader's.
  Generations generations;
  std::set<std::string> typed_matmuls;  ///< The kernels whose names give a precision.
  /// Kernels that neither their name nor their operator classifies. They count as other_compute.
  std::map<std::string, double> unknown_kernel_ms;
  /// Of a trace: its host and process id, and when it starts by that host's clock.
  std::string process;
  double start_ms = 0;
  std::vector<Fact> facts;
  std::vector<std::string> notes;   ///< Each is to follow "A: ".
  std::vector<std::string> alarms;  ///< What `comm` found.
  std::string command;              ///< Would measure it again.

  /// At least a nanosecond.
  [[nodiscard]] bool has_time() const { return total_ms >= 1e-6; }
};

}  // namespace parorch::compare
