// All that `parorch compare` has to say, for two profiles or for two sweeps config by config.
#pragma once

#include "orchestrator/compare/comparison.hpp"
#include "orchestrator/compare/inputs.hpp"

namespace parorch::compare {

/// One config in both sweeps.
struct Pairing {
  std::string name;
  std::string a_status;
  std::string b_status;
  std::optional<Comparison> comparison;  ///< Only if both have a time.

  [[nodiscard]] bool broke() const { return a_status == "ok" && b_status != "ok"; }
};

struct Findings {
  std::string a_name;
  std::string b_name;
  /// Of sweeps, that of the config that lost most, or else gained most.
  std::optional<Comparison> shown;
  std::vector<Pairing> configs;  ///< Empty unless there are several, or the one has no time.
  std::vector<std::string> notes;
  Verdict verdict;
  int broken = 0;  ///< What ended ok in A and not in B.
  std::optional<double> worst_change;
};

/// Throws InputError for two things that have nothing to compare.
Findings compare_paths(const std::string& a, const std::string& b, const Warn& warn);

/// Within 100 columns, but for the command.
std::string findings_text(const Findings& findings);

Json findings_json(const Findings& findings);

}  // namespace parorch::compare
