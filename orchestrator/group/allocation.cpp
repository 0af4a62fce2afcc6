#include "orchestrator/group/allocation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <sstream>

#include "common/base/error.hpp"
#include "common/base/parse_number.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/capture.hpp"

namespace parorch {
namespace {

/// The words that scontrol prints.
std::vector<std::string> scontrol(std::vector<std::string> words) {
  constexpr double kDeadlineS = 120;
  words.insert(words.begin(), "scontrol");
  const Captured answer = capture(words, kDeadlineS);
  if (!answer.problem.empty()) {
    throw InputError(fmt::format("cannot ask Slurm about {}: {}", words.back(), answer.problem));
  }
  std::istringstream stream(answer.out);
  return {std::istream_iterator<std::string>(stream), {}};
}

/// Of "gpu:2(IDX:0-1)", "gpu:a100:1(IDX:0),gpu:v100:1(IDX:1)" or "nic:1".
int count_gpus(std::string gres) {
  for (std::size_t open = 0; (open = gres.find('(')) != std::string::npos;) {
    gres.erase(open, gres.find(')', open) - open + 1);
  }
  int total = 0;
  std::istringstream entries(gres);
  for (std::string entry; std::getline(entries, entry, ',');) {
    if (entry.starts_with("gpu:")) total += leading_number(entry.substr(entry.rfind(':') + 1), 0);
  }
  return total;
}

/// Before 22.05, --overlap shares only the cores, and the step would wait for memory and GPUs.
void require_overlap() {
  const std::vector<std::string> words = scontrol({"--version"});
  const int year = words.empty() ? 0 : leading_number(words.back(), 0);
  constexpr int kFirstYear = 22;
  if (year == 0 || year >= kFirstYear) return;
  throw InputError(
      fmt::format("a group on several nodes needs Slurm 22.05 or later, and this is {}; one node "
                  "works with any",
                  words.back()));
}

/// srun reads its defaults from these, and they describe the job's tasks, not one keeper.
bool shapes_step(std::string_view name) {
  constexpr auto kPrefixes = std::to_array<std::string_view>(
      {"SLURM_NTASKS",       "SLURM_NPROCS",       "SLURM_NNODES",    "SLURM_GPUS",
       "SLURM_GPU_BIND",     "SLURM_GRES",         "SLURM_TRES_",     "SLURM_CPUS_PER_",
       "SRUN_CPUS_PER_TASK", "SLURM_CPU_BIND",     "SLURM_MEM_BIND",  "SLURM_MEM_PER_",
       "SLURM_DISTRIBUTION", "SLURM_EXACT",        "SLURM_EXCLUSIVE", "SLURM_HOSTFILE",
       "SLURM_LABELIO",      "SLURM_UNBUFFEREDIO", "SLURM_STDINMODE", "SLURM_STDOUTMODE",
       "SLURM_STDERRMODE",   "SRUN_INPUT",         "SRUN_OUTPUT",     "SRUN_ERROR"});
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

}  // namespace

std::vector<AllocatedNode> allocated_nodes(int count, const Variables& env) {
  const auto job = env.find("SLURM_JOB_ID");
  if (job == env.end()) {
    throw InputError(fmt::format(
        "nodes is {0}, and this is not a Slurm allocation: run inside `salloc --nodes {0}`, or use "
        "`parorch submit`",
        count));
  }
  require_overlap();
  // A line for each run of like nodes: "Nodes=n[1-2] CPU_IDs=0-7 Mem=64000 GRES=gpu:2(IDX:0-1)".
  std::vector<AllocatedNode> nodes;
  const std::vector<std::string> words = scontrol({"--details", "show", "job", job->second});
  for (std::size_t i = 0; i + 1 < words.size(); ++i) {
    if (!words[i].starts_with("Nodes=") || !words[i + 1].starts_with("CPU_IDs=")) continue;
    const bool has_gres = i + 3 < words.size() && words[i + 3].starts_with("GRES=");
    const int gpus = has_gres ? count_gpus(words[i + 3].substr(5)) : 0;
    for (const std::string& name : scontrol({"show", "hostnames", words[i].substr(6)})) {
      nodes.push_back({name, gpus});
    }
  }
  if (std::ssize(nodes) < count) {
    throw InputError(fmt::format("nodes is {}, and Slurm job {} has {}: ask for more with --nodes",
                                 count, job->second, nodes.size()));
  }
  nodes.resize(static_cast<std::size_t>(count));
  return nodes;
}

std::string node_address(const std::string& name) {
  constexpr std::string_view kField = "NodeAddr=";
  for (const std::string& word : scontrol({"show", "node", name})) {
    if (word.starts_with(kField)) return word.substr(kField.size());
  }
  return name;
}

SpawnRequest through_srun(const SpawnRequest& request, const std::vector<AllocatedNode>& nodes) {
  SpawnRequest srun = request;
  srun.program = find_program("srun", request.env);
  std::erase_if(srun.env, [](const auto& entry) { return shapes_step(entry.first); });
  std::vector<std::string> names;
  int gpus = nodes.front().gpus;
  for (const AllocatedNode& node : nodes) {
    names.push_back(node.name);
    gpus = std::min(gpus, node.gpus);
  }
  srun.arguments = {fmt::format("--nodes={}", nodes.size()),
                    fmt::format("--ntasks={}", nodes.size()), "--ntasks-per-node=1",
                    "--nodelist=" + joined(names, ","), "--input=all",
                    // The step shares all that the job holds with the orchestrator.
                    "--overlap", "--mem=0",
                    // When a node is lost, the other keepers live to clean up and to report.
                    "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none",
                    "--mpi=none", "--export=ALL", "--job-name=parorch-keeper"};
  // Without it, or with --gpus, a node may get one GPU, depending on how the job asked for its own.
  if (gpus > 0) srun.arguments.push_back(fmt::format("--gpus-per-node={}", gpus));
  srun.arguments.push_back(request.program);
  srun.arguments.insert(srun.arguments.end(), request.arguments.begin(), request.arguments.end());
  return srun;
}

Preemption preemption_of(const Variables& env) {
  const auto job = env.find("SLURM_JOB_ID");
  if (job == env.end()) return Preemption::none;
  try {
    const std::vector<std::string> words = scontrol({"show", "job", job->second});
    // The id of an array's last task is also the array's, which shows every task.
    const auto own = std::ranges::find(words, "JobId=" + job->second);
    const auto value_of = [&](std::string_view name) {
      const auto found = std::find_if(
          own, words.end(), [&](const std::string& word) { return word.starts_with(name); });
      return found == words.end() ? "None" : found->substr(name.size());
    };
    if (value_of("PreemptTime=") == "None") return Preemption::none;
    return value_of("JobState=") == "RUNNING" ? Preemption::in_grace_time : Preemption::over;
  } catch (const InputError&) {
    return Preemption::none;
  }
}

}  // namespace parorch
