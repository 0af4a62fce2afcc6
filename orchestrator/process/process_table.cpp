#include "orchestrator/process/process_table.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "common/base/parse_number.hpp"

namespace parorch {
namespace {

std::string read_proc(pid_t pid, std::string_view file) {
  std::ostringstream text;
  text << std::ifstream(fmt::format("/proc/{}/{}", pid, file), std::ios::binary).rdbuf();
  return text.str();
}

std::vector<pid_t> all_processes() {
  std::vector<pid_t> pids;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    const pid_t pid = leading_number(entry->path().filename().string(), 0);
    if (pid > 0) pids.push_back(pid);
  }
  return pids;
}

}  // namespace

std::optional<ProcessState> process_state(pid_t pid) {
  // "pid (name) state parent group session terminal foreground flags ...", with any name.
  const std::string stat = read_proc(pid, "stat");
  const std::size_t name_end = stat.rfind(')');
  if (name_end == std::string::npos) return std::nullopt;
  std::istringstream fields(stat.substr(name_end + 1));
  char state = 0;
  pid_t parent = 0;
  long unused = 0;
  unsigned long flags = 0;
  if (!(fields >> state >> parent >> unused >> unused >> unused >> unused >> flags)) {
    return std::nullopt;
  }
  constexpr unsigned long kExiting = 0x4;
  constexpr unsigned long kAfterCoreDump = 0x8;
  constexpr unsigned long kSignalled = 0x400;
  return ProcessState{.parent = parent,
                      .frozen = state == 'T' || state == 't',
                      .dying = (flags & (kExiting | kAfterCoreDump | kSignalled)) != 0};
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::map<pid_t, std::vector<pid_t>> children;
  for (const pid_t pid : all_processes()) {
    if (const auto state = process_state(pid)) children[state->parent].push_back(pid);
  }
  std::vector<pid_t> found = std::move(children[ancestor]);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto next = children.extract(found[i]);
    if (next) found.insert(found.end(), next.mapped().begin(), next.mapped().end());
  }
  return found;
}

std::vector<pid_t> processes_with(const std::string& entry) {
  const std::string wanted = '\0' + entry + '\0';
  std::vector<pid_t> found;
  for (const pid_t pid : all_processes()) {
    if (('\0' + read_proc(pid, "environ")).find(wanted) != std::string::npos) found.push_back(pid);
  }
  return found;
}

}  // namespace parorch
