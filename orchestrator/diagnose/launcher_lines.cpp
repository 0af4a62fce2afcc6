#include "orchestrator/diagnose/launcher_lines.hpp"

#include <array>
#include <boost/regex.hpp>
#include <csignal>

#include "common/base/parse_number.hpp"
#include "common/base/words.hpp"
#include "orchestrator/classify/pattern_index.hpp"

namespace parorch::diagnose {
namespace {

struct LineForm {
  LineKind kind;
  std::string_view patterns;  ///< As PatternIndex takes them. They spare most lines the next.
  /// Its named groups: host, rank, local, pid, tasks, size, nodes, node, and code, signal or how.
  const char* expression = "";
  bool from_launcher = false;
};

constexpr bool kLauncher = true;

constexpr auto kForms = std::to_array<LineForm>({
    // torchrun
    {LineKind::spawned, "failed (exitcode: ",
     R"(exitcode: (?<code>-?\d+)\) local_rank: (?<local>\d+) \(pid: (?<pid>\d+))", kLauncher},
    {LineKind::stopped, "Sending process #*closing signal|Terminating process #*via signal",
     R"(process (?<pid>\d+))", kLauncher},
    {LineKind::summary_part, "^  host      : ", R"(: (?<host>\S+))"},
    {LineKind::summary_part, "^  rank      : ", R"((?<rank>\d+) \(local_rank: (?<local>\d+))"},
    {LineKind::summary_end, "^  exitcode  : ", R"((?<code>-?\d+) \(pid: (?<pid>\d+))", kLauncher},
    {LineKind::indented_traceback, "^  traceback : Traceback"},
    {LineKind::started, "Setting OMP_NUM_THREADS environment variable|WORLD INFO DICT", "",
     kLauncher},
    {LineKind::noise,
     "^  traceback : |^  time      : |^  error_file: |^=====|^-----|^Failures:|^Root Cause (|"
     "^  <NO_OTHER_FAILURES>|Killing subprocess|^pdsh@"},

    // DeepSpeed
    {LineKind::node_ranks, "nnodes=#*num_local_procs=",
     R"(nnodes=(?<nodes>\d+), num_local_procs=(?<size>\d+), node_rank=(?<node>\d+))", kLauncher},
    {LineKind::spawned, "process #*spawned with command",
     R"(process (?<pid>\d+) spawned(.*--local_rank=(?<local>\d+))?)", kLauncher},
    // The command that it shows is that of the node's last rank, whichever has failed.
    {LineKind::mention, "exits with return code = ", R"(return code = (?<code>-?\d+))", kLauncher},
    {LineKind::spawned, "Process #*exits successfully", R"(Process (?<pid>\d+) (?<how>exits))",
     kLauncher},

    // torch.multiprocessing.spawn, accelerate and submitit
    {LineKind::quoted_traceback, "^-- Process #*terminated with the following",
     R"(Process (?<local>\d+) terminated with the following (?<how>error))", kLauncher},
    {LineKind::mention, "Exception: process #*terminated with",
     R"(process (?<local>\d+) terminated with (exit code (?<code>\d+)|(?<how>.*)))", kLauncher},
    {LineKind::mention, "died with <Signals.", R"(Signals\.\w+: (?<signal>\d+))"},
    {LineKind::mention, "JobEnvironment(job_id=",
     R"(hostname=(?<host>[^,]+),.*global_rank=(?<rank>\d+)\((?<size>\d+))"},

    // Ray
    {LineKind::mention, "pid=#*) world_rank=",
     R"(ip=(?<host>[^,]+), pid=(?<pid>\d+)\) world_rank=(?<rank>\d+), local_rank=(?<local>\d+))",
     kLauncher},
    {LineKind::quoted_traceback, "ray::*(pid=#", R"(\(pid=(?<pid>\d+), ip=(?<host>[^,)]+))"},
    {LineKind::quoted_traceback, "[Rank #* Error Snippet]", R"(Rank (?<rank>\d+))"},
    {LineKind::on_behalf, "Worker PID: #",
     R"(Worker IP address: (?<host>\S+) .*Worker PID: (?<pid>\d+))"},
    {LineKind::on_behalf, "Memory on the node (IP: ", R"(IP: (?<host>[^,]+),.*?pid=(?<pid>\d+))"},

    // Open MPI and Cray's PALS
    {LineKind::mention, "noticed that process rank",
     R"(rank (?<rank>\d+) with PID \d+ on node (?<host>\S+) exited on signal (?<signal>\d+))"},
    {LineKind::summary_part, "^  Process name: [[", R"(\],(?<rank>\d+)\])"},
    {LineKind::summary_end, "^  Exit code:  ", R"((?<code>\d+))"},
    {LineKind::mention, ": rank #* died from signal #|: rank #* exited with code #",
     R"(^(?<host>\S+): rank (?<rank>\d+) (died from signal (?<signal>\d+)|.*code (?<code>\d+)))"},

    // Slurm, the kernel and the shell
    {LineKind::mention, "^srun: error: *: task",
     R"(error: (?<host>\S+): tasks? (?<tasks>[\d,-]+): (Exited with exit code (?<code>\d+)|(?<how>.*)))"},
    {LineKind::scheduler, "emory: Killed process #|emory: Kill process #",
     R"((?<how>Kill)(ed)? process (?<pid>\d+))"},
    {LineKind::scheduler, "^slurmstepd|^srun: |CANCELLED AT|oom_kill event|oom-kill event"},
    {LineKind::on_behalf, "NVRM: Xid*pid=#", R"(pid=(?<pid>\d+))"},
    {LineKind::mention,
     ": line #*Killed|: line #*Segmentation fault|: line #*Aborted|: line #*Bus error|"
     ": line #*Illegal instruction|: line #*Floating point",
     R"(line \d+: +(?<pid>\d+) (?<how>\w+))"},
    {LineKind::own_end, "^Killed|^Segmentation fault|^Aborted|^Bus error|^Illegal instruction",
     R"(^(?<how>\w+)( fault| error| instruction)?( \(core dumped\))?\s*$)"},
    {LineKind::own_end,
     "Fatal Python error: ", R"(error: (?<how>Segmentation|Aborted|Bus|Illegal|Floating))"},
    {LineKind::own_end, "Caught signal #* (Segm|Caught signal #* (Bus", R"(signal (?<signal>\d+))"},
    {LineKind::own_end, "^terminate called", R"((?<how>terminate))"},

    // NCCL and the program
    {LineKind::communicator, "^NCCL INFO*nranks #", R"(rank (?<rank>\d+) nranks (?<size>\d+))"},
    {LineKind::address, "^NCCL INFO Bootstrap*Using|^NCCL INFO NET/*Using",
     R"(:(?<host>\d+\.\d+\.\d+\.\d+)<)"},
    {LineKind::noise, "^NCCL INFO"},
    {LineKind::finished,
     "raining completed|raining complete.|raining complete!|raining finished|"
     "raining Complete|raining Finished|raining done|Done training|Finished training|"
     "'train_runtime'|after training is done|Trainer.fit` stopped|"
     "worker group successfully finished"},
    {LineKind::finished, "exited with 0|exited with code 0|exit code 0|exit code: 0|exit status 0",
     R"(^(?!.*[Rr]ank).*exit[^0]*(?<code>0)\W*$)"},
    {LineKind::started,
     "^NCCL version|Running training|esuming from|esumed from|oading checkpoint from|"
     "Started training worker group|Started distributed worker|will restart worker group"},
    {LineKind::world_size, "orld size|orld_size|ORLD_SIZE|MEMBER: #",
     R"((?i)(?<![a-z_])(?<!parallel )((dist_)?world[ _]size\W{1,60}|member: \d+/)(?<size>\d+))"},
});

/// By the words of strsignal, as shells and srun print them, or by the signal's name.
std::optional<RankExit> exit_named(const std::string& how) {
  static constexpr auto kWords = std::to_array<std::tuple<std::string_view, const char*, int>>(
      {{"Kill", "SIGKILL", SIGKILL},
       {"Out Of Memory", "SIGKILL", SIGKILL},
       {"Segmentation", "SIGSEGV", SIGSEGV},
       {"Abort", "SIGABRT", SIGABRT},
       {"terminate", "SIGABRT", SIGABRT},
       {"Bus", "SIGBUS", SIGBUS},
       {"Illegal", "SIGILL", SIGILL},
       {"Floating", "SIGFPE", SIGFPE},
       {"Terminated", "SIGTERM", SIGTERM},
       {"Hangup", "SIGHUP", SIGHUP},
       {"Interrupt", "SIGINT", SIGINT}});
  for (const auto& [word, name, number] : kWords) {
    if (how.starts_with(word) || how.find(name) != std::string::npos)
      return RankExit{.signal = number};
  }
  return RankExit{.code = how == "exits" ? 0 : 1};
}

/// Of "0-2,5".
std::vector<int> tasks_in(const std::string& list) {
  std::vector<int> tasks;
  for (const std::string& range : split(list, ',')) {
    const int last = leading_number(range.substr(range.find('-') + 1), kUnknown);
    for (int task = std::max(0, leading_number(range, 0)); task <= last && last < kMostRanks;
         ++task)
      tasks.push_back(task);
  }
  return tasks;
}

}  // namespace

std::optional<LauncherLine> read_launcher_line(std::string_view line) {
  static const PatternIndex index(kForms);
  static const std::vector<boost::regex> expressions = [] {
    std::vector<boost::regex> all;
    all.reserve(kForms.size());
    for (const LineForm& form : kForms) all.emplace_back(form.expression);
    return all;
  }();
  const auto row = index.match(line);
  if (!row) return std::nullopt;
  const LineForm& form = kForms.at(*row);
  LauncherLine read{.kind = form.kind, .from_launcher = form.from_launcher};
  if (*form.expression == '\0') return read;
  boost::cmatch match;
  try {
    if (!boost::regex_search(line.data(), line.data() + line.size(), match, expressions[*row]))
      return std::nullopt;
  } catch (const std::runtime_error&) {
    return std::nullopt;  // Too intricate a line for it, and so none of these.
  }
  const auto count = [&](const char* name, int usual) {
    const int number = leading_number(match.str(name), usual);
    return number < kMostRanks ? number : usual;
  };
  read.who = {.host = short_host_name(match.str("host")),
              .rank = count("rank", kUnknown),
              .local_rank = count("local", kUnknown),
              .pid = leading_number(match.str("pid"), kUnknown)};
  read.tasks = tasks_in(match.str("tasks"));
  read.size = count("size", 0);
  read.nodes = count("nodes", 0);
  read.node_rank = count("node", 0);
  if (match["how"].matched) read.exit = exit_named(match.str("how"));
  if (match["signal"].matched) read.exit = RankExit{.signal = count("signal", 0)};
  if (match["code"].matched) {
    const int code = std::max(-NSIG, count("code", 1));
    read.exit = RankExit{.code = std::max(code, 0), .signal = std::max(-code, 0)};
  }
  return read;
}

}  // namespace parorch::diagnose
