#include "orchestrator/record/store.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRuns = "runs";
constexpr const char* kRecordFile = "record.json";

void append(Records& records, Records more) {
  std::ranges::move(more, std::back_inserter(records));
}

}  // namespace

std::string safe_file_name(std::string name) {
  constexpr std::size_t kLongest = 80;
  name.resize(std::min(name.size(), kLongest));
  for (char& letter : name) {
    if (std::isalnum(static_cast<unsigned char>(letter)) == 0 && letter != '.' && letter != '-')
      letter = '_';
  }
  if (name.empty() || name.front() == '.') return '_' + name;
  return name;
}

std::string run_name(const Resolved& run) {
  const std::vector<std::string>& command = run.config.command;
  const std::string what =
      command.empty() ? run.model.name : fs::path(command.front()).filename().string();
  return fmt::format("{}-{}-{}", safe_file_name(what), strategy_label(run.config), run.id);
}

fs::path new_results_folder(const std::string& what) {
  require_writable("results");
  std::string time = timestamp().substr(0, std::string_view("2000-01-01T00:00:00").size());
  std::erase(time, ':');
  const std::string stem = fmt::format("results/{}-{}", what, time);
  for (int number = 1;; ++number) {
    fs::path folder = number == 1 ? stem : fmt::format("{}-{}", stem, number);
    if (fs::create_directory(folder)) return folder;
  }
}

void Store::create() const {
  require_writable(folder_);
  require_writable(folder_ / kRuns);
}

Records Store::attempts(const std::string& name) const {
  Records records;
  for (const fs::path& attempt : numbered_folders(folder_ / kRuns / name)) {
    if (fs::exists(attempt / kRecordFile))
      append(records, read_records(attempt / kRecordFile, warn_));
  }
  return records;
}

bool Store::has_open_attempt(const std::string& name) const {
  const std::vector<fs::path> begun = numbered_folders(folder_ / kRuns / name);
  return !begun.empty() && !fs::exists(begun.back() / kRecordFile);
}

fs::path Store::begin_attempt(const std::string& name) const {
  return claim_numbered(folder_ / kRuns / name);
}

Json Store::with_history(const fs::path& attempt, Json record) const {
  const fs::path name = attempt.parent_path().filename();
  record["logs"] = (kRuns / name / attempt.filename()).string();
  for (const Json& old : attempts(name)) {
    if (!has_status(old, Status::invalid) && machine_kind(old) != machine_kind(record)) continue;
    Json summary;
    for (const char* key : {"status", "error", "failure", "throughput_samples_per_sec", "timing",
                            "started", "wall_s", "logs"}) {
      summary[key] = field(old, key);
    }
    record["attempts"].push_back(summary);
  }
  return record;
}

void Store::save(const fs::path& attempt, NodeRecord& record) const {
  record = node_record(with_history(attempt, record_json(record)));
  replace_file(attempt / kRecordFile, json_text(record_json(record), 1) + "\n");
}

void Store::save(const fs::path& attempt, TrainingRecord& record) const {
  const Json json = with_history(attempt, record_json(record));
  // Before the write, since a record that cannot be saved is still printed.
  record = training_record(json);
  replace_file(attempt / kRecordFile, json_text(json, 1) + "\n");
}

void Store::save_all(const fs::path& attempt, const Records& records) {
  replace_file(attempt / kRecordFile, array_text(records));
}

TrainingRecord Store::save_invalid(const std::string& name, TrainingRecord record) const {
  const TrainingRecords earlier = training_records(attempts(name));
  if (!earlier.empty() && earlier.back().status == Status::invalid &&
      earlier.back().error.text() == record.error.text()) {
    return earlier.back();
  }
  save(begin_attempt(name), record);
  return record;
}

std::vector<fs::path> Store::record_files() const {
  std::vector<fs::path> files;
  std::error_code absent;
  for (const fs::directory_entry& run : fs::directory_iterator(folder_ / kRuns, absent)) {
    for (const fs::path& attempt : numbered_folders(run)) {
      if (fs::exists(attempt / kRecordFile)) files.push_back(attempt / kRecordFile);
    }
  }
  std::ranges::sort(files, {}, &fs::path::native);
  return files;
}

Records Store::read_results() const {
  if (!fs::exists(results_file())) return {};
  bool whole = false;
  Records records;
  // On NFS, a read fails when another node replaces the file meanwhile.
  for (int tries = 0; tries < 4 && !whole; ++tries) {
    whole = true;
    records = read_records(results_file(), [&](const std::string& /*problem*/) { whole = false; });
  }
  if (!whole) {
    const fs::path aside =
        folder_ / fmt::format("results.json.{}.kept", safe_file_name(timestamp()));
    std::error_code moved_by_another;
    fs::rename(results_file(), aside, moved_by_another);
    warn_(fmt::format("{} held something other than records, and is kept as {}",
                      results_file().string(), aside.string()));
  }
  return records;
}

Records Store::write_results(const Records& more) const {
  // Of several writers the last to rename wins, so each looks again afterwards.
  for (std::vector<fs::path> files = record_files();;) {
    Records own = read_all_records(files, warn_);
    // Records that were merged in from elsewhere stay: only `attempts` replaces a record.
    Records all = read_results();
    append(all, std::move(own));
    append(all, more);
    all = merge_records(std::move(all));
    replace_file(results_file(), array_text(all));

    std::vector<fs::path> now = record_files();
    if (now == files) return all;
    files = std::move(now);
  }
}

}  // namespace parorch
