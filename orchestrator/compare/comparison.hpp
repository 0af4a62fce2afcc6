// Where two profiles differ. Every difference of time is B's less A's.
#pragma once

#include "orchestrator/compare/profile.hpp"

namespace parorch::compare {

/// One kernel, collective or operator on both sides.
struct Change {
  std::string name;
  std::optional<Tally> a;  ///< Absent from a table, it may only have been cut off.
  std::optional<Tally> b;

  [[nodiscard]] bool matched() const { return a && b; }
  [[nodiscard]] double delta_ms() const { return (b ? b->ms : 0) - (a ? a->ms : 0); }
};

struct Cause {
  Category category = Category::idle;
  double a_ms = 0;
  double b_ms = 0;
  std::vector<Change> kernels;  ///< Both have first what adds most to the category's difference.
  std::vector<Change> operators;
  bool by_operator = false;  ///< The kernels are not the same ones, so the operators tell more.
  bool counts = false;       ///< It stands out from the noise and from what tables leave out.

  [[nodiscard]] double delta_ms() const { return b_ms - a_ms; }
  [[nodiscard]] const std::vector<Change>& items() const {
    return by_operator ? operators : kernels;
  }
};

struct Difference {
  Fact a;
  Fact b;
};

struct Verdict {
  std::string text;
  std::string confirm;  ///< A command; empty if there is nothing to confirm.
};

struct Comparison {
  Profile a;
  Profile b;
  std::vector<Cause> categories;  ///< Those with any time, the largest difference first.
  /// Those that hold the others up on the slower side. The categories are then theirs alone.
  std::vector<int> slow_ranks;
  std::vector<Difference> differences;
  std::vector<std::string> notes;
  double work_ratio = 1;  ///< B's work to A's.
  /// B's time for the same work, over A's, less 1. Of collectives and hardware: the worst item's.
  double change = 0;
  bool tie = false;
  Verdict verdict;

  [[nodiscard]] bool b_is_slower() const { return b.total_ms >= a.total_ms * work_ratio; }
  /// Whether the items are measurements of their own, whose sum is no one's time.
  [[nodiscard]] bool itemised() const {
    return a.source == Source::collectives || a.source == Source::hardware;
  }
};

/// Both must have time.
Comparison compare_profiles(Profile a, Profile b);

/// The part of the total, of 1, that the categories account for.
double explained(const Profile& profile);

/// From all else in the comparison.
Verdict verdict_of(const Comparison& comparison);

}  // namespace parorch::compare
