// Runs `compare` on files that a test writes.
#pragma once

#include <doctest/doctest.h>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/compare/findings.hpp"
#include "orchestrator/record/table.hpp"
#include "tests/support/sweeps.hpp"

namespace parorch::test {

inline Json compared(const std::string& a, const std::string& b) {
  const compare::Findings findings = compare::compare_paths(a, b, [](const std::string&) {});
  for (const std::string& line : split(compare::findings_text(findings), '\n')) {
    if (line.find(findings.verdict.confirm) == line.npos || findings.verdict.confirm.empty())
      CHECK_MESSAGE(text_width(line) <= 100, line);
  }
  return compare::findings_json(findings);
}

inline Json compared_texts(const std::string& a, const std::string& b) {
  const TempDir folder;
  write_text(folder / "a", a);
  write_text(folder / "b", b);
  return compared(folder / "a", folder / "b");
}

/// Null if the category is no cause.
inline Json cause(const Json& findings, const std::string& category) {
  for (const Json& one : findings["causes"]) {
    if (one["category"] == category) return one;
  }
  return nullptr;
}

inline bool notes(const Json& findings, const std::string& words) {
  return says(findings["notes"].dump(), words);
}

inline doctest::Approx about(double value) { return doctest::Approx(value).epsilon(1e-3); }

}  // namespace parorch::test
