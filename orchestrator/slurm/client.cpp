#include "orchestrator/slurm/client.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/text_file.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/capture.hpp"
#include "orchestrator/process/spawn.hpp"
#include "orchestrator/slurm/variables.hpp"

namespace parorch {
namespace {

constexpr double kQueryDeadlineS = 120;

/// The number after `name` and its "="; 0 if there is none.
long setting(const std::string& text, const char* name) {
  const std::size_t equals = text.find('=', text.find(name));
  return equals == std::string::npos ? 0 : std::strtol(&text[equals + 1], nullptr, 10);
}

}  // namespace

bool has_slurm() {
  try {
    find_program("sbatch", inherited_environment());
    return true;
  } catch (const InputError&) {
    return false;
  }
}

void require_slurm() {
  if (has_slurm()) return;
  throw InputError(
      "sbatch is not on PATH; submit from a login node, or see the script with --print");
}

SlurmJob submit_script(const std::filesystem::path& script) {
  // sbatch retries a busy controller itself, and to kill it might leave a job that nobody knows of.
  constexpr double kNoDeadlineS = 2e6;
  constexpr std::int64_t kMostScriptBytes = 64 << 20;
  const Captured answer = capture(
      {"sbatch", "--parsable", script}, kNoDeadlineS,
      sbatch_environment(read_text_file(script, kMostScriptBytes), inherited_environment()));
  // A site's wrapper may print lines of its own first.
  const std::vector<std::string> lines = split(answer.out, '\n');
  const std::string id =
      lines.empty() ? "" : lines.back().substr(0, lines.back().find_first_not_of("0123456789"));
  if (!id.empty()) {
    const std::size_t mark = lines.back().find(';');
    return {id, mark == std::string::npos ? "" : lines.back().substr(mark + 1)};
  }
  throw InputError(fmt::format("Slurm did not take {}: {}", script.string(),
                               answer.problem.empty() ? "sbatch gave no job id" : answer.problem));
}

int max_array_tasks() {
  constexpr long kUsual = 1001;
  std::string config;
  try {
    config = capture({"scontrol", "show", "config"}, kQueryDeadlineS).out;
  } catch (const InputError&) {
    return kUsual;
  }
  const long size = setting(config, "MaxArraySize");
  const long tasks = setting(config, "max_array_tasks");
  const long most = size > 0 ? size : kUsual;
  return static_cast<int>(tasks > 0 ? std::min(most, tasks) : most);
}

std::vector<std::string> node_names(const std::string& list) {
  if (list.find('[') == std::string::npos) return split(list, ',');
  if (!has_slurm())
    throw InputError("only Slurm can expand " + list + "; here, name the nodes one by one");
  const Captured answer = capture({"scontrol", "show", "hostnames", list}, kQueryDeadlineS);
  if (!answer.problem.empty() || answer.out.empty())
    throw InputError(fmt::format("{} is not a list of nodes, such as n[1-4],n7", list));
  return split(answer.out, '\n');
}

std::map<std::string, std::string> node_states(const std::string& partition,
                                               const std::string& cluster) {
  std::vector<std::string> query = {"sinfo", "--noheader", "--Node", "--format=%N %T"};
  query.push_back(partition.empty() ? "--all" : "--partition=" + partition);
  if (!cluster.empty()) query.push_back("--clusters=" + cluster);
  const Captured answer = capture(query, kQueryDeadlineS);
  if (!answer.problem.empty()) throw InputError("sinfo cannot list the nodes: " + answer.problem);
  std::map<std::string, std::string> states;
  for (const std::string& line : split(answer.out, '\n')) {
    const std::vector<std::string> words = split(line, ' ');
    if (words.size() == 2 && words[0] != "CLUSTER:") states[words[0]] = words[1];
  }
  return states;
}

std::map<std::string, std::string> unfinished_jobs(const std::string& comma_separated_ids,
                                                   const std::string& cluster) {
  std::vector<std::string> query = {"squeue", "--noheader",        "--array",
                                    "--all",  "--format=%A %i %T", "--jobs=" + comma_separated_ids};
  if (!cluster.empty()) query.push_back("--clusters=" + cluster);
  const Captured answer = capture(query, kQueryDeadlineS);
  // Slurm forgets a job some minutes after its end.
  if (!answer.problem.empty() && answer.problem.find("Invalid job id") == std::string::npos) {
    throw InputError("squeue cannot tell which jobs are still queued: " + answer.problem);
  }
  std::map<std::string, std::string> states;
  for (const std::string& line : split(answer.out, '\n')) {
    const std::vector<std::string> words = split(line, ' ');
    if (words.size() == 3 && words[2] != "COMPLETING")
      states[words[0]] = states[words[1]] = words[2];
  }
  return states;
}

}  // namespace parorch
