#include "orchestrator/slurm/variables.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#include "common/base/words.hpp"

namespace parorch {
namespace {

/// Each of parorch's scripts settles these, also where it asks for none. Each is the start of a
/// name.
constexpr auto kOurs = std::to_array<std::string_view>(
    {"SBATCH_ARRAY_INX", "SBATCH_CPUS_PER_", "SBATCH_ERROR", "SBATCH_GPU_BIND", "SBATCH_GPUS",
     "SBATCH_MEM_PER_", "SBATCH_TRES_"});

struct OddName {
  std::string_view option;
  std::string_view letter;
  std::string_view variables;
};

/// The options that have a letter, or whose variables are not SBATCH_ and their name.
constexpr auto kOddNames = std::to_array<OddName>({
    {"--account", "-A", "SBATCH_ACCOUNT"},
    {"--bb", "", "SBATCH_BURST_BUFFER"},
    {"--clusters", "-M", "SBATCH_CLUSTERS SLURM_CLUSTERS"},
    {"--constraint", "-C", "SBATCH_CONSTRAINT"},
    {"--core-spec", "-S", "SBATCH_CORE_SPEC"},
    {"--cpu-freq", "", "SBATCH_CPU_FREQ_REQ"},
    {"--distribution", "-m", "SBATCH_DISTRIBUTION"},
    {"--hint", "", "SBATCH_HINT SLURM_HINT"},
    {"--input", "-i", "SBATCH_INPUT"},
    {"--job-name", "-J", "SBATCH_JOB_NAME"},
    {"--no-kill", "-k", "SBATCH_NO_KILL"},
    {"--no-requeue", "", "SBATCH_REQUEUE SBATCH_NO_REQUEUE"},
    {"--overcommit", "-O", "SBATCH_OVERCOMMIT"},
    {"--oversubscribe", "-s", "SBATCH_EXCLUSIVE"},
    {"--partition", "-p", "SBATCH_PARTITION"},
    {"--qos", "-q", "SBATCH_QOS"},
    {"--requeue", "", "SBATCH_REQUEUE SBATCH_NO_REQUEUE"},
    {"--segment", "", "SBATCH_SEGMENT_SIZE"},
    {"--switches", "", "SBATCH_REQ_SWITCH"},
    {"--time", "-t", "SBATCH_TIMELIMIT"},
});

std::vector<std::string> variables_of(const std::string& option) {
  for (const OddName& odd : kOddNames) {
    // sbatch takes the start of an option's name for the option.
    const bool named = option.starts_with("--")
                           ? option.size() > 3 && odd.option.starts_with(option)
                           : !odd.letter.empty() && option.starts_with(odd.letter);
    if (named) return split(std::string(odd.variables), ' ');
  }
  std::string name = "SBATCH" + option.substr(1);
  for (char& letter : name) letter = letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  return {name};
}

}  // namespace

Variables sbatch_environment(const std::string& script, Variables env) {
  std::erase_if(env, [](const auto& entry) {
    return entry.first == "SBATCH_GRES" || entry.first == "SBATCH_WAIT" ||
           std::ranges::any_of(kOurs, [&](auto start) { return entry.first.starts_with(start); });
  });
  for (const std::string& line : split(script, '\n')) {
    const std::size_t start = line.find('-');
    if (!line.starts_with("#SBATCH ") || start == std::string::npos) continue;
    const std::string option = line.substr(start, line.find_first_of("= \"", start) - start);
    for (const std::string& name : variables_of(option)) env.erase(name);
  }
  return env;
}

}  // namespace parorch
