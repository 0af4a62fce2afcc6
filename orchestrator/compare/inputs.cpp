#include "orchestrator/compare/inputs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/file_kind.hpp"
#include "common/base/json_file.hpp"
#include "common/base/words.hpp"
#include "orchestrator/comm/nccl_tests.hpp"
#include "orchestrator/comm/results.hpp"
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

struct ProfileFile {
  Profile profile;
  std::string name;
};

/// Of WORKER.TIME.pt.trace.json, as PyTorch's trace handler names each cycle's file.
std::string worker_of(const std::string& file_name) {
  const std::size_t end = file_name.find(".pt.trace.");
  const std::size_t dot =
      end == file_name.npos ? end : file_name.find_last_not_of("0123456789", end - 1);
  constexpr std::size_t kShortestTime = 10;
  return dot != file_name.npos && file_name[dot] == '.' && end - dot > kShortestTime
             ? file_name.substr(0, dot)
             : "";
}

/// Numbers the ranks of files that name none. The traces of one process are its profiling cycles,
/// unless they overlap: containers may share a host's name and a process id.
void number_ranks(std::vector<ProfileFile>& files) {
  std::map<std::string, std::vector<const Profile*>> earlier;
  int next = 0;
  for (auto& [profile, name] : files) {
    std::vector<const Profile*>& same_process = earlier[worker_of(name) + "\n" + profile.process];
    const bool is_cycle =
        profile.source == Source::trace && !same_process.empty() &&
        std::ranges::none_of(same_process, [&own = profile](const Profile* other) {
          return other->start_ms < own.start_ms + own.total_ms / 2 &&
                 own.start_ms < other->start_ms + other->total_ms / 2;
        });
    for (std::size_t i = 0; i < profile.ranks.size(); ++i)
      profile.ranks[i].rank = is_cycle ? same_process.front()->ranks.at(i).rank : next++;
    if (is_cycle || same_process.empty()) same_process.push_back(&profile);
  }
}

/// Files of one rank are its successive stretches, and add up. The total is the mean of the ranks'.
Profile join_ranks(std::vector<ProfileFile> files) {
  const bool numbered = std::ranges::all_of(files, [](const ProfileFile& file) {
    const Profile& own = file.profile;
    return own.source == Source::trace && own.ranks.size() == 1 && own.ranks[0].rank >= 0;
  });
  if (!numbered) number_ranks(files);
  std::map<int, RankTimes> ranks;
  Profile all = files.front().profile;
  all.total_ms = all.work = all.loader_ms = 0;
  all.unknown_kernel_ms.clear();
  double wall_ms = 0;
  bool added_up = false;
  for (const auto& [file, name] : files) {
    for (const std::string& note : file.notes) {
      if (std::ranges::count(files.front().profile.notes, note) == 0)
        all.notes.push_back(name + ": " + note);
    }
    for (const auto& [kernel, ms] : file.unknown_kernel_ms) all.unknown_kernel_ms[kernel] += ms;
    for (const RankTimes& times : file.ranks) {
      const auto [place, is_new] = ranks.try_emplace(times.rank, times);
      if (!is_new) add_times(place->second, times);
      added_up = added_up || !is_new;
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
  if (!numbered && files.size() > 1 && ranks.size() > 1)
    all.notes.emplace_back("its files name no ranks, so they are numbered in the order of names");
  if (added_up) all.notes.emplace_back("its files of one rank are added up");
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

std::vector<ProfileFile> profiles_in(const fs::path& folder, Content content,
                                     const std::vector<std::string>& extensions) {
  std::vector<ProfileFile> profiles;
  std::vector<std::string> others;
  for (const fs::path& path : files_in(folder)) {
    std::optional<Profile> profile;
    if (std::ranges::count(extensions, lower_case(path.extension().native())) > 0) {
      if (InputFile file(path); content_of(file.head()) == content) profile = read_pytorch(file);
    }
    if (profile) {
      profiles.push_back({std::move(*profile), path.filename()});
    } else {
      others.push_back(path.filename());
    }
  }
  if (!profiles.empty() && !others.empty()) {
    profiles.front().profile.notes.push_back(
        fmt::format("{} of its files, such as {}, hold no {} and are left out", others.size(),
                    others.front(), content == Content::trace ? "trace" : "table"));
  }
  return profiles;
}

Input read_folder(const fs::path& folder, const Warn& warn) {
  const bool is_ours = fs::exists(folder / "results.json") || fs::exists(folder / "record.json");
  std::vector<ProfileFile> profiles;
  if (!is_ours) profiles = profiles_in(folder, Content::trace, {".json", ".gz"});
  if (profiles.empty()) {
    Records records = comm::read_results({folder}, warn).records;
    if (!records.empty()) return records;
    profiles = profiles_in(folder, Content::text, {".txt", ".log", ".out", ".gz"});
  }
  if (profiles.empty()) {
    throw InputError(fmt::format(
        "{} holds no records, and no traces or profiler tables directly in it", folder.string()));
  }
  return join_ranks(std::move(profiles));
}

Input read_file(const fs::path& path, const Warn& warn) {
  InputFile file(path);
  if (const auto kind = binary_kind(file.head()))
    throw InputError(fmt::format("{} is {}", path.string(), *kind));
  if (comm::is_nccl_tests_output(file.head())) {
    Records records = comm::nccl_tests_records(file.rest(), path, warn);
    if (records.empty())
      throw InputError(path.string() + " has nccl-tests' headings, and no results");
    return records;
  }
  const Content content = content_of(file.head());
  if (content == Content::hardware)
    return hardware_profile(hardware_from(parse_json(file.rest(), path), path));
  if (content == Content::records) {
    const Json json = parse_json(file.rest(), path);
    Records records = json.is_array() ? json.get<Records>() : Records(1, json);
    const std::size_t foreign =
        std::erase_if(records, [](const Json& one) { return !field(one, "status").is_string(); });
    if (foreign > 0 && !records.empty())
      warn(fmt::format("skipped {} of the entries in {}: they are not records", foreign,
                       path.string()));
    if (!records.empty()) return merge_records(std::move(records));
  } else if (auto profile = read_pytorch(file)) {
    return join_ranks({{std::move(*profile), path}});
  }
  throw InputError(
      fmt::format("{} is not a record, output of nccl-tests, hardware profile, Chrome trace or "
                  "profiler table; a table is what prof.key_averages().table() prints, with its "
                  "line of headings",
                  path.string()));
}

}  // namespace

Input read_input(const std::string& argument, const Warn& warn) {
  std::error_code error;
  if (fs::is_directory(argument, error)) return read_folder(argument, warn);
  if (argument == "-" || fs::exists(argument, error)) return read_file(argument, warn);
  if (const auto hardware = built_in_hardware(argument)) return hardware_profile(*hardware);
  throw InputError(fmt::format("there is no file or folder {}, and the built-in profiles are {}",
                               argument, joined(built_in_hardware_names())));
}

}  // namespace parorch::compare
