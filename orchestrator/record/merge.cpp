#include "orchestrator/record/merge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// Of records that sort alike, which is rare unless they are the same.
void add_distinct(const std::vector<Json*>& alike, Records& merged) {
  if (std::ranges::all_of(alike, [&](const Json* record) { return *record == *alike.front(); })) {
    merged.push_back(std::move(*alike.front()));
    return;
  }
  std::map<std::string, Json*> distinct;
  for (Json* record : alike) {
    const auto [place, is_new] = distinct.emplace(canonical_text(*record), record);
    if (!is_new && json_text(*record) < json_text(*place->second)) place->second = record;
  }
  for (const auto& item : distinct) merged.push_back(std::move(*item.second));
}

}  // namespace

bool is_record(const Json& json) {
  const bool trains = field(json, "strategy").is_string() && json.contains("model_size");
  return field(json, "status").is_string() &&
         (trains || is_comm_record(json) || is_node_record(json));
}

Records elements(Json json) {
  if (json.is_array()) return std::move(json.get_ref<Json::array_t&>());
  Records one;
  one.push_back(std::move(json));
  return one;
}

std::string canonical_text(const Json& record) {
  return nlohmann::json(record).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Records read_records(const fs::path& file, const Warn& warn) {
  Records records;
  try {
    records = elements(read_json_file(file));
  } catch (const InputError& error) {
    warn(fmt::format("skipped a file: {}", error.what()));
  }
  const std::size_t foreign =
      std::erase_if(records, [](const Json& json) { return !is_record(json); });
  if (foreign > 0 && records.empty()) {
    warn(fmt::format("skipped {}: it holds no records", file.string()));
  } else if (foreign > 0) {
    warn(fmt::format("skipped {} of the entries in {}: they are not records", foreign,
                     file.string()));
  }
  return records;
}

Records read_all_records(const std::vector<fs::path>& files, const Warn& warn) {
  constexpr std::size_t kMostThreads = 4;
  constexpr std::size_t kFilesPerThread = 100;
  std::vector<Records> found(files.size());
  std::vector<std::string> warnings(files.size());
  std::atomic<std::size_t> next = 0;
  const auto read_on = [&] {
    for (std::size_t i = next++; i < files.size(); i = next++) {
      found[i] = read_records(files[i], [&](const std::string& text) { warnings[i] = text; });
    }
  };
  std::vector<std::future<void>> readers(
      std::min(kMostThreads - 1, files.size() / kFilesPerThread));
  for (auto& reader : readers) reader = std::async(read_on);
  read_on();
  for (auto& reader : readers) reader.get();

  Records records;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (!warnings[i].empty()) warn(warnings[i]);
    std::ranges::move(found[i], std::back_inserter(records));
  }
  return records;
}

std::vector<fs::path> json_files(const std::vector<fs::path>& paths) {
  std::vector<fs::path> files;
  for (const fs::path& path : paths) {
    std::error_code error;
    if (!fs::exists(path, error))
      throw InputError(fmt::format("there is no file or folder {}", path.string()));
    if (!fs::is_directory(path)) {
      files.push_back(path);
      continue;
    }
    for (const auto& entry :
         fs::recursive_directory_iterator(path, fs::directory_options::skip_permission_denied)) {
      if (entry.path().extension() == ".json" && entry.is_regular_file(error))
        files.push_back(entry);
    }
  }
  std::ranges::sort(files, {}, &fs::path::native);
  return files;
}

Records merge_records(Records records) {
  std::set<std::pair<std::string, std::string>> replaced;
  std::vector<RecordHeading> headings;
  headings.reserve(records.size());
  for (const Json& record : records) {
    const RecordHeading& heading = headings.emplace_back(heading_of(record));
    for (const Json& attempt : *heading.attempts)
      replaced.emplace(heading.id.text(), text_field(attempt, "started"));
  }
  std::map<std::tuple<std::string, double, std::string>, std::vector<Json*>> sorted;
  for (std::size_t i = 0; i < records.size(); ++i) {
    const RecordHeading& heading = headings[i];
    const std::pair run(heading.id.text(), heading.started.text());
    if (!run.first.empty() && replaced.contains(run)) continue;
    const std::string rest = fmt::format("{}\n{}\n{}\n{}", heading.model_size.text(),
                                         heading.strategy.text(), run.first, run.second);
    sorted[{machine_kind(records[i]), heading.parameters.number().value_or(0), rest}].push_back(
        &records[i]);
  }
  Records merged;
  for (const auto& item : sorted) add_distinct(item.second, merged);
  return merged;
}

}  // namespace parorch
