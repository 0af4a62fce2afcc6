#include "orchestrator/diagnose/log_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/regex.hpp>
#include <filesystem>
#include <set>

#include "common/base/error.hpp"
#include "common/base/terminal.hpp"

namespace parorch::diagnose {
namespace {

namespace fs = std::filesystem;

/// Scripts and configs lie beside logs, and may quote an error.
bool named_like_log(const fs::path& path) {
  static const boost::regex names(R"([^.]+|.+\.(log|out|err|txt|stdout|stderr|[oe]?\d+))");
  const fs::path name = path.extension() == ".gz" ? path.stem() : path.filename();
  return boost::regex_match(name.string(), names) && name != "Makefile" && name != "Dockerfile";
}

void add_folder(const fs::path& folder, std::vector<LogFile>& files) {
  std::set<fs::path> found;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    std::error_code dangling;
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(dangling) && named_like_log(entry->path())) {
      found.insert(entry->path());
    }
  }
  if (error) throw InputError(fmt::format("cannot read {}: {}", folder.string(), error.message()));
  if (found.empty()) {
    throw InputError(
        fmt::format("{} holds no .log, .out, .err or .txt file; name the logs", folder.string()));
  }
  for (const fs::path& path : found)
    files.push_back({.path = path, .name = path.lexically_relative(folder), .in_folder = true});
}

/// torchrun's --log-dir has RUN/attempt_0/LOCAL_RANK/stderr.log. Only the last attempt counts.
void name_torchrun_files(std::vector<LogFile>& files) {
  static const boost::regex layout(R"((.*)attempt_(\d{1,4})/(\d{1,4})/[^/]+)");
  std::map<std::string, int> last_attempt;
  boost::smatch match;
  for (LogFile& file : files) {
    if (!boost::regex_match(file.path, match, layout)) continue;
    file.owner = {.node = "run " + match.str(1), .local_rank = std::stoi(match.str(3))};
    int& last = last_attempt[match.str(1)];
    last = std::max(last, std::stoi(match.str(2)));
  }
  std::erase_if(files, [&](const LogFile& file) {
    return boost::regex_match(file.path, match, layout) &&
           std::stoi(match.str(2)) < last_attempt.at(match.str(1));
  });
}

/// The path without what tells a process's two streams apart.
std::string without_stream(const std::string& path) {
  static const boost::regex stream(R"(([._-]?(std)?(out|err)(?![a-z])|\.log|\.txt|\.gz)+$)");
  return boost::regex_replace(path, stream, "");
}

/// Files whose paths differ in one number, counted from 0, are srun's tasks: job-7-0.out, ....
void name_numbered_files(std::vector<LogFile>& files) {
  static const boost::regex number(R"((?<!\d)\d{1,5}(?!\d))");
  std::map<std::string, std::multimap<int, LogFile*>> by_template;
  for (LogFile& file : files) {
    if (file.owner.is_one()) continue;
    const std::string path = file.owner.node;
    for (boost::sregex_iterator at(path.begin(), path.end(), number), end; at != end; ++at) {
      const std::string others =
          path.substr(0, at->position()) + '\0' + path.substr(at->position() + at->length());
      by_template[others].emplace(std::stoi(at->str()), &file);
    }
  }
  for (const auto& [others, numbered] : by_template) {
    std::set<int> numbers;
    for (const auto& entry : numbered) numbers.insert(entry.first);
    if (numbers.size() < 2 || *numbers.rbegin() != std::ssize(numbers) - 1) continue;
    for (const auto& [task, file] : numbered) file->owner = {.node = task_node(task), .task = task};
  }
}

}  // namespace

std::vector<LogFile> find_logs(const std::vector<std::string>& paths) {
  std::vector<LogFile> files;
  for (const std::string& path : paths) {
    if (std::error_code missing; path != "-" && fs::is_directory(path, missing)) {
      add_folder(path, files);
    } else {
      files.push_back({.path = path, .name = path == "-" ? "stdin" : path});
    }
  }
  name_torchrun_files(files);
  std::set<std::string> processes;
  for (const LogFile& file : files) processes.insert(without_stream(file.path));
  static const boost::regex ranked(
      R"((?<![a-z])(local[_-]?)?rank[_.-]?(\d{1,5})(?!\d)[^/]*(/[^/]*)?$)", boost::regex::icase);
  for (LogFile& file : files) {
    file.name = quotable(file.name);
    if (file.owner.is_one()) continue;
    if (processes.size() > 1) file.owner.node = without_stream(file.path);
    // A lone file in a folder such as lora_rank8 is not one rank's.
    const std::string path = processes.size() > 1 ? file.path : fs::path(file.path).stem().string();
    boost::smatch match;
    if (!boost::regex_search(path, match, ranked) || std::stoi(match.str(2)) >= kMostRanks)
      continue;
    if (processes.size() == 1 && match.position() > 0) continue;
    if (match[1].matched) file.owner.node = "";
    (match[1].matched ? file.owner.local_rank : file.owner.rank) = std::stoi(match.str(2));
  }
  // Nor are several that all have the same number.
  const auto as_first = [&](const LogFile& file) { return file.owner.rank == files[0].owner.rank; };
  if (processes.size() > 1 && std::ranges::all_of(files, as_first)) {
    for (LogFile& file : files) file.owner.rank = kUnknown;
  }
  name_numbered_files(files);
  return files;
}

}  // namespace parorch::diagnose
