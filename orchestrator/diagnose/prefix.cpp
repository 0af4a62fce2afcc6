#include "orchestrator/diagnose/prefix.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace parorch::diagnose {
namespace {

/// Reads from the start of a line. A step that does not match takes nothing.
struct Cursor {
  std::string_view rest;

  bool take(std::string_view text) {
    const bool found = !rest.empty() && rest.front() == text.front() && rest.starts_with(text);
    if (found) rest.remove_prefix(text.size());
    return found;
  }

  bool take_one_of(std::string_view letters) {
    const bool found = !rest.empty() && std::ranges::count(letters, rest.front()) > 0;
    if (found) rest.remove_prefix(1);
    return found;
  }

  bool number(int& value) {
    if (!at_digit()) return false;
    const auto read = std::from_chars(rest.data(), rest.data() + rest.size(), value);
    if (read.ec == std::errc()) rest = {read.ptr, rest.data() + rest.size()};
    return read.ec == std::errc();
  }

  template <class Test>
  std::string_view take_while(Test test) {
    const std::string_view taken(rest.begin(), std::ranges::find_if_not(rest, test));
    rest.remove_prefix(taken.size());
    return taken;
  }

  std::string_view host() {
    return take_while([](char c) {
      return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || (c >= 'A' && c <= 'Z') ||
             c == '.' || c == '-' || c == '_';
    });
  }

  void skip_digits() {
    take_while([](char c) { return c >= '0' && c <= '9'; });
  }

  [[nodiscard]] bool at_digit() const { return !rest.empty() && rest[0] >= '0' && rest[0] <= '9'; }
};

/// "09:26", "09:26:53" or "09:26:53.589", on that day.
std::optional<double> take_clock(Cursor& at, int month, int day) {
  int hours = 0;
  int minutes = 0;
  int seconds = 0;
  if (at.rest.size() < 5 || at.rest[2] != ':') return std::nullopt;
  if (!at.number(hours) || !at.take(":") || !at.number(minutes)) return std::nullopt;
  if (Cursor next = at; next.take(":") && next.number(seconds)) at = next;
  if (Cursor next = at; next.take_one_of(".,") && next.at_digit()) (at = next).skip_digits();
  return (((month * 31.0 + day) * 24 + hours) * 60 + minutes) * 60 + seconds;
}

/// "2025-03-14T09:26:53.5Z ", "[2025-03-14 09:26:53,018] ", "Mar 14 09:26:53 " or "[09:26:53] ".
bool take_timestamp(std::string_view& line, Prefix& prefix) {
  constexpr std::string_view kMonths = "JanFebMarAprMayJunJulAugSepOctNovDec";
  constexpr std::size_t kFirstColon = 15;  // That of "[2025-03-14T09:26" is the latest.
  const std::string_view head = line.substr(0, kFirstColon);
  const std::size_t colon = head.find(':');
  if (colon == std::string_view::npos || colon + 1 == line.size() || line[colon + 1] == ' ')
    return false;
  Cursor at{line};
  const bool bracket = at.take("[");
  int year = 0;
  int month = 0;
  int day = 0;
  if (Cursor date = at; date.number(year) && date.take_one_of("-/") && date.number(month) &&
                        date.take_one_of("-/") && date.number(day) && date.take_one_of(" T_")) {
    at = date;
  } else if (at.rest.size() > 7 && at.rest[3] == ' ' && at.rest[6] == ' ') {
    const std::size_t place = kMonths.find(at.rest.substr(0, 3));
    if (place % 3 != 0 || place == std::string_view::npos) return false;
    month = static_cast<int>(place / 3) + 1;
    Cursor{at.rest.substr(at.rest[4] == ' ' ? 5 : 4)}.number(day);
    at.rest.remove_prefix(7);
  }
  const std::optional<double> time_s = take_clock(at, month, day);
  if (!time_s) return false;
  if (!at.take("Z") && !at.take(" UTC") && at.take_one_of("+-")) {
    at.skip_digits();
    if (at.take(":")) at.skip_digits();
  }
  if (bracket && !at.take("]")) return false;
  at.take(":");
  if (!at.take_one_of(" \t") && !at.rest.empty()) return false;
  // Kubernetes' own log files.
  if (Cursor next = at; (next.take("stdout ") || next.take("stderr ")) && next.take_one_of("FP")) {
    next.take(" ");
    at = next;
  }
  if (!prefix.time_s && month > 0) prefix.time_s = time_s;
  line = at.rest;
  return true;
}

/// PyTorch's "[E314 09:26:53.589 File.cpp:1]" and "W0314 09:26:53.589 ...", which stay.
void read_glog_time(std::string_view line, Prefix& prefix) {
  Cursor at{line};
  at.take("[");
  int date = 0;
  if (!prefix.time_s && at.take_one_of("IWEF") && at.number(date) && at.take(" "))
    prefix.time_s = take_clock(at, date / 100, date % 100);
}

/// torchrun --tee's "[default3]:", mpirun's "[1,3]<stderr>:" and kubectl's "[pod/name/main] ".
bool take_bracket(std::string_view& line, Prefix& prefix) {
  Cursor at{line};
  if (!at.take("[")) return false;
  int number = 0;
  if (at.take("pod/")) {
    const std::string_view pod = at.host();
    if (!at.take("/") || at.host().empty() || !at.take("] ")) return false;
    prefix.host = pod;
    prefix.host_is_node = true;
  } else if (at.number(number)) {
    if (!at.take(",") || !at.number(number) || !at.take("]<std") || at.host().empty() ||
        !at.take(">:") || number >= kMostRanks) {
      return false;
    }
    prefix.mpi_rank = number;
  } else {
    const std::string_view role =
        at.take_while([](unsigned char c) { return std::isalpha(c) != 0 || c == '_'; });
    if (role.empty() || !at.number(number) || !at.take("]:") || number >= kMostRanks) return false;
    // torchtitan names the role "rank", before PyTorch's own prefix.
    if (role == "rank" && !at.rest.starts_with("[rank")) return false;
    prefix.local_rank = number;
  }
  line = at.rest;
  return true;
}

/// Ray's "(RayTrainWorker pid=671, ip=10.0.0.2) ", "(pid=671) " and "(raylet) ".
bool take_ray_actor(std::string_view& line, Prefix& prefix) {
  if (!line.starts_with('(')) return false;
  const std::size_t pid = line.starts_with("(raylet") ? 0 : line.find("pid=");
  const std::size_t end = pid == std::string_view::npos ? pid : line.find(')', pid);
  if (end == std::string_view::npos) return false;
  const std::string_view inside = line.substr(pid, end - pid);
  if (pid > 0 && !Cursor{inside.substr(4)}.number(prefix.pid)) return false;
  if (const std::size_t ip = inside.find("ip="); ip != std::string_view::npos)
    prefix.host = Cursor{inside.substr(ip + 3)}.host();
  line.remove_prefix(std::min(line.size(), end + 2));
  return true;
}

/// NCCL's "node7:4103:4219 [3] ...".
bool take_nccl_process(std::string_view& line, Prefix& prefix) {
  Cursor at{line};
  const std::string_view host = at.host();
  int pid = 0;
  int thread = 0;
  int device = 0;
  if (host.empty() || !at.take(":") || !at.number(pid) || !at.take(":") || !at.number(thread) ||
      !at.take(" [") || !at.number(device) || !at.take("] ")) {
    return false;
  }
  line = at.rest;
  if (prefix.pid >= 0) return true;  // Ray gives each actor its GPU as number 0.
  if (prefix.host.empty()) prefix.host = host;
  prefix.pid = pid;
  prefix.device = device;
  return true;
}

/// PyTorch's "[rank3]:", which stays. What a log collector has put before it goes. Returns the
/// rest.
std::string_view read_torch_rank(std::string_view& line, Prefix& prefix) {
  constexpr std::size_t kLongestPrefix = 120;
  const std::size_t start = line.substr(0, kLongestPrefix).find("[rank");
  if (start == std::string_view::npos ||
      line.substr(0, start).find("Error") != std::string_view::npos)
    return line;
  Cursor at{line.substr(start + 5)};
  int rank = 0;
  if (!at.number(rank) || !at.take("]:") || rank >= kMostRanks) return line;
  prefix.rank = rank;
  line.remove_prefix(start);
  return at.rest;
}

}  // namespace

bool PrefixReader::take_task(std::string_view& line, Prefix& prefix) {
  Cursor at{line};
  at.take_while([](char c) { return c == ' '; });
  int task = 0;
  if (prefix.task >= 0 || !at.number(task) || task >= kMostRanks || !at.take(":")) return false;
  if (!at.take(" ") && !at.rest.empty()) return false;
  if (!tasks_[task]) {
    // "100: loss 3.2" counts steps.
    Cursor text = at;
    if (at.rest.empty() || text.take("loss") || text.take("Loss") || text.take("train") ||
        (text.at_digit() && at.rest.find(':') == std::string_view::npos)) {
      return false;
    }
    tasks_[task] = true;
  }
  prefix.task = task;
  line = at.rest;
  return true;
}

bool PrefixReader::take_host(std::string_view& line, Prefix& prefix) {
  Cursor at{line};
  const std::string_view host = at.host();
  if (host.empty() || !prefix.host.empty() || !at.take(":")) return false;
  if (!at.take(" ") && !at.rest.empty()) return false;
  if (!hosts_.contains(host)) {
    const bool launcher = at.rest.starts_with('[') && at.rest.find("[launch.py:") != at.rest.npos;
    Prefix unused;
    std::string_view rest = at.rest;
    const bool own_line = rest.starts_with(host) && take_nccl_process(rest, unused);
    // A logger's "ERROR: " or an exception's name may come before the last two.
    const bool plausible = std::ranges::none_of(host, [](char c) { return c >= 'A' && c <= 'Z'; });
    const bool printed = rest.starts_with("[rank") || rest.starts_with("Traceback (most");
    if (!launcher && !own_line && !(plausible && printed)) return false;
    hosts_.emplace(host);
  }
  prefix.host = host;
  prefix.host_is_node = true;
  line = at.rest;
  return true;
}

Prefix PrefixReader::read(std::string_view& line) {
  Prefix prefix;
  while (take_timestamp(line, prefix) || take_task(line, prefix) || take_bracket(line, prefix) ||
         take_ray_actor(line, prefix) || take_nccl_process(line, prefix) ||
         take_host(line, prefix)) {
  }
  read_glog_time(read_torch_rank(line, prefix), prefix);
  return prefix;
}

}  // namespace parorch::diagnose
