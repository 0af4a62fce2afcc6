#include "orchestrator/slurm/spelling.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr const char* kSbatchOptions =
    "account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment "
    "consolidate-segments constraint container container-id contiguous core-spec "
    "cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency "
    "distribution error exclude exclusive export export-file extra extra-node-info get-user-env "
    "gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags "
    "hint hold ignore-pbs input job-name kill-on-invalid-dep licenses mail-type mail-user "
    "mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nice no-kill no-requeue "
    "nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node "
    "ntasks-per-socket oom-kill-step open-mode output overcommit oversubscribe parsable "
    "partition power prefer priority profile propagate qos quiet reboot requeue reservation "
    "resv-ports segment signal sockets-per-node spread-job stepmgr switches test-only "
    "thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid use-min-nodes "
    "verbose wait wait-all-nodes wckey wrap";

/// The others need a value.
constexpr const char* kSbatchSwitches =
    "consolidate-segments contiguous exclusive get-user-env hold ignore-pbs nice no-kill "
    "no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue "
    "resv-ports spread-job stepmgr test-only use-min-nodes verbose wait";

void require_values(const std::vector<std::string>& words, const std::vector<std::string>& known) {
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool bare = word + 1 == words.end() || word[1].starts_with("--");
    if (bare && std::ranges::count(known, *word) > 0 &&
        std::ranges::count(split(kSbatchSwitches, ' '), word->substr(2)) == 0)
      throw InputError(fmt::format("sbatch's {} needs a value", *word));
  }
}

}  // namespace

void check_sbatch_spelling(const std::vector<std::string>& words,
                           const std::vector<std::string>& own) {
  std::vector<std::string> theirs = split(kSbatchOptions, ' ');
  for (std::string& name : theirs) name.insert(0, "--");
  require_values(words, theirs);
  bool after_dashes = false;
  for (const std::string& word : words) {
    after_dashes = after_dashes || word == "--";
    std::string flag = word.substr(0, word.find('='));
    if (word == "--" || !flag.starts_with("--") || std::ranges::count(theirs, flag) > 0) continue;
    std::ranges::replace(flag, '_', '-');
    if (flag == "--dry-run" || flag == "--strict" || flag == "--list") {
      throw InputError(fmt::format(
          "{} is an option of parorch sweep; did you mean --print, which sends nothing?", flag));
    }
    if (flag == "--shard" || flag == "--jobs") {
      throw InputError(fmt::format(
          "{} is an option of parorch sweep; here, see --configs-per-task and --throttle", flag));
    }
    if (after_dashes) {
      if (std::ranges::count(own, flag) == 0) continue;
      throw InputError(fmt::format(
          "{} is parorch's option, and what follows -- goes to sbatch; put it before --", flag));
    }
    theirs.insert(theirs.begin(), own.begin(), own.end());
    throw InputError(fmt::format(
        "neither submit nor sbatch has an option {}; {} An option of your site's goes after --",
        word.substr(0, word.find('=')), suggestion(flag, theirs)));
  }
}

}  // namespace parorch
