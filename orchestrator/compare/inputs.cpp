#include "orchestrator/compare/inputs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/words.hpp"
#include "orchestrator/compare/ours.hpp"
#include "orchestrator/compare/pytorch.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch::compare {
namespace {

namespace fs = std::filesystem;

enum class Content : std::uint8_t { trace, hardware, records, text };

Content content_of(std::string_view head) {
  const auto has = [&](std::string_view part) { return head.find(part) != head.npos; };
  std::string start(head.substr(0, 4096));
  std::erase_if(start, [](char letter) { return letter >= 0 && letter <= ' '; });
  // A log's lines may start with "[rank0]".
  const bool json = start.starts_with('{') || start.starts_with("[{") || start == "[]" ||
                    start.starts_with("//") || start.starts_with("/*");
  if (has("\"traceEvents\"")) return Content::trace;
  if (!json) return Content::text;
  if (has("\"hardware_schema\"")) return Content::hardware;
  return has("\"ph\"") && has("\"ts\"") ? Content::trace : Content::records;
}

/// One of our own also carries a part of its record.
Profile read_trace_profile(InputFile& file) {
  Trace trace = read_trace(file);
  const std::string record = trace.about["otherData.record"];
  Profile profile = trace_profile(std::move(trace));
  if (!record.empty())
    add_record_facts(profile,
                     training_record(parse_json(record, file.path().string() + "'s otherData")));
  return profile;
}

std::optional<Profile> read_pytorch(InputFile& file) {
  if (content_of(file.head()) == Content::trace) return read_trace_profile(file);
  const Table table = parse_table(file.rest());
  if (table.rows.empty()) return std::nullopt;
  return table_profile(table);
}

void add_times(RankTimes& sum, const RankTimes& more) {
  for (std::size_t i = 0; i < sum.parts.size(); ++i) {
    CategoryTime& part = sum.parts.at(i);
    part.ms += more.parts.at(i).ms;
    for (const auto& [name, tally] : more.parts.at(i).kernels) part.kernels[name].add(tally);
    for (const auto& [name, tally] : more.parts.at(i).operators) part.operators[name].add(tally);
  }
}

/// Files that name the same rank are its successive stretches, and add up. The total is the mean
/// of the ranks'.
Profile join_ranks(std::vector<Profile> files) {
  const bool numbered = std::ranges::all_of(files, [](const Profile& file) {
    return file.source == Source::trace && file.ranks.size() == 1 && file.ranks[0].rank >= 0;
  });
  std::map<int, RankTimes> ranks;
  Profile all = files.front();
  all.total_ms = all.work = all.loader_ms = 0;
  double wall_ms = 0;
  for (Profile& file : files) {
    for (RankTimes& times : file.ranks) {
      if (!numbered) times.rank = static_cast<int>(ranks.size());
      const auto [place, is_new] = ranks.try_emplace(times.rank, times);
      if (!is_new) add_times(place->second, times);
      all.total_ms += file.total_ms;
      all.work += file.work;
      all.loader_ms += file.loader_ms;
      wall_ms += file.wall_ms.value_or(0);
    }
  }
  all.ranks.clear();
  for (auto& item : ranks) all.ranks.push_back(std::move(item.second));
  const auto count = static_cast<double>(ranks.size());
  for (double* sum : {&all.total_ms, &all.work, &all.loader_ms}) *sum /= count;
  if (all.wall_ms) all.wall_ms = wall_ms / count;
  if (!numbered && files.size() > 1)
    all.notes.emplace_back("its files name no ranks, so they are numbered in the order of names");
  if (numbered && ranks.size() < files.size())
    all.notes.emplace_back("its files of one rank are added up");
  if (count > 1 && count < all.world_size)
    all.notes.push_back(fmt::format("it has {} of the {} ranks", count, all.world_size));
  return all;
}

/// Those directly in it, with "rank2" before "rank10".
std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (entry.is_regular_file(error) && !entry.path().filename().native().starts_with('.'))
      files.push_back(entry);
  }
  std::ranges::sort(files, {},
                    [](const fs::path& file) { return std::pair(file.native().size(), file); });
  return files;
}

std::vector<Profile> profiles_in(const fs::path& folder, Content content,
                                 const std::vector<std::string>& extensions) {
  std::vector<Profile> profiles;
  for (const fs::path& path : files_in(folder)) {
    if (std::ranges::count(extensions, lower_case(path.extension().native())) == 0) continue;
    InputFile file(path);
    if (content_of(file.head()) != content) continue;
    if (auto profile = read_pytorch(file)) profiles.push_back(std::move(*profile));
  }
  return profiles;
}

Input read_folder(const fs::path& folder, const Warn& warn) {
  const bool is_ours = fs::exists(folder / "results.json") || fs::exists(folder / "record.json");
  std::vector<Profile> profiles;
  if (!is_ours) profiles = profiles_in(folder, Content::trace, {".json", ".gz"});
  if (profiles.empty()) {
    Records records = merge_records(read_all_records(json_files({folder}), warn));
    if (!records.empty()) return records;
    profiles = profiles_in(folder, Content::text, {".txt", ".log", ".out"});
  }
  if (profiles.empty()) {
    throw InputError(fmt::format(
        "{} holds no records, and no traces or profiler tables directly in it", folder.string()));
  }
  return join_ranks(std::move(profiles));
}

Input read_file(const fs::path& path) {
  InputFile file(path);
  const Content content = content_of(file.head());
  if (content == Content::hardware)
    return hardware_profile(hardware_from(parse_json(file.rest(), path), path));
  if (content == Content::records) {
    const Json json = parse_json(file.rest(), path);
    Records records = json.is_array() ? json.get<Records>() : Records(1, json);
    std::erase_if(records, [](const Json& one) { return !field(one, "status").is_string(); });
    if (!records.empty()) return merge_records(std::move(records));
  } else if (auto profile = read_pytorch(file)) {
    return join_ranks({std::move(*profile)});
  }
  throw InputError(fmt::format(
      "{} is no record, hardware profile, Chrome trace or profiler table; a table is what "
      "prof.key_averages().table() prints, with its line of headings",
      path.string()));
}

}  // namespace

Input read_input(const std::string& argument, const Warn& warn) {
  std::error_code error;
  if (fs::is_directory(argument, error)) return read_folder(argument, warn);
  if (argument == "-" || fs::exists(argument, error)) return read_file(argument);
  if (const auto hardware = built_in_hardware(argument)) return hardware_profile(*hardware);
  throw InputError(fmt::format("there is no file or folder {}, and the built-in profiles are {}",
                               argument, joined(built_in_hardware_names())));
}

}  // namespace parorch::compare
