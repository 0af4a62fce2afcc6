// A results folder:
//   results.json                           the merged array
//   runs/MODEL-STRATEGY-ID/N/record.json   attempt N of a config, beside its ranks' logs
// An attempt has one writer and its record is written once, so any number of processes on any
// number of nodes may share a folder without locks.
#pragma once

#include <filesystem>

#include "common/config/resolve.hpp"
#include "orchestrator/record/merge.hpp"
#include "orchestrator/record/node_record.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

/// The name of a config's folder under runs/.
std::string run_name(const Resolved& run);

/// Letters, digits and ".-_" as they are, anything else as "_".
std::string safe_file_name(std::string name);

/// A new folder under results/, named after `what` and the time.
std::filesystem::path new_results_folder(const std::string& what);

class Store {
 public:
  /// Touches nothing yet.
  Store(std::filesystem::path folder, Warn warn)
      : folder_(std::move(folder)), warn_(std::move(warn)) {}

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path results_file() const { return folder_ / "results.json"; }

  void warn(const std::string& text) const { warn_(text); }

  /// Makes the folder. Throws InputError if it cannot be written.
  void create() const;

  /// A config's records, oldest first.
  [[nodiscard]] Records attempts(const std::string& name) const;

  /// Whether the config's latest attempt has begun and left no record.
  [[nodiscard]] bool has_open_attempt(const std::string& name) const;

  /// A new, empty folder for an attempt.
  [[nodiscard]] std::filesystem::path begin_attempt(const std::string& name) const;

  /// Sets the record's `logs`, lists the attempts that it replaces, and writes it.
  void save(const std::filesystem::path& attempt, NodeRecord& record) const;
  void save(const std::filesystem::path& attempt, TrainingRecord& record) const;

  /// For an attempt that leaves several records, none of which replaces another.
  static void save_all(const std::filesystem::path& attempt, const Records& records);

  /// Saves an `invalid` record, unless the latest says the same: that one is then returned.
  [[nodiscard]] TrainingRecord save_invalid(const std::string& name, TrainingRecord record) const;

  /// Merges every record, and `more`, into results.json. Returns what it then holds.
  Records write_results(const Records& more = {}) const;

 private:
  [[nodiscard]] Json with_history(const std::filesystem::path& attempt, Json record) const;
  [[nodiscard]] std::vector<std::filesystem::path> record_files() const;
  [[nodiscard]] Records read_results() const;

  std::filesystem::path folder_;
  Warn warn_;
};

}  // namespace parorch
