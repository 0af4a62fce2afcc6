// Sweep files and results folders for tests.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "tests/support/harness.hpp"

namespace parorch::test {

/// A sweep file and its results folder, in a folder of their own.
struct SweepDir : TempDir {
  explicit SweepDir(const std::string& text) { write_text(file, text); }
  /// Each config runs `script` in sh on one rank, in this folder, with $1 from 0 to `count` - 1.
  SweepDir(const std::string& script, int count) { write_shell_sweep(script, count); }

  void write_shell_sweep(const std::string& script, int count) const;
  /// parorch's arguments for the sweep, with --json.
  [[nodiscard]] Words arguments(const std::string& verb = "sweep") const;
  Finished run(const Words& flags = {}, const Environment& env = {}) const;  // NOLINT(*-nodiscard)
  [[nodiscard]] Json results() const;

  std::string file = *this / "sweep.json";
  std::string out = *this / "out";
};

/// One field of each element, by a JSON pointer such as "/config/seed".
Json column(const Json& array, const std::string& pointer);

/// Whether the condition came true within a minute.
bool eventually(const std::function<bool()>& condition);

}  // namespace parorch::test
