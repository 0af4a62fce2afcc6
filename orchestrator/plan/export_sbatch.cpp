// The script that launches an export, under sbatch or, on one node, under bash.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/plan/export_formats.hpp"

namespace parorch {
namespace {

constexpr const char* kJobHead = R"sh(#!/bin/bash
# {}, from parorch plan --export. Add your partition and account, and check the time limit.
# Submit it with your Python environment active, or activate that below.
# Arguments of this script are passed on to the training command.
{}# shellcheck disable=SC1003,SC2016  # What is in single quotes is plain text.
set -eu

# sbatch runs a copy of this script, so look for the folder that has the original.
for files in "$PWD" "$(dirname "$0")" {}; do
  if cmp -s "$0" "$files/{}"; then break; fi
done
)sh";

constexpr const char* kJobRendezvous =
    R"sh(MASTER_ADDR=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?run this with sbatch}" | head -n 1)
MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
)sh";

std::string sbatch_options(const ExportJob& job) {
  constexpr int kCoresPerRank = 4;
  constexpr std::int64_t kUsualHostBytes = 32'000'000'000;
  const int ranks = job.ranks_per_node();
  std::vector<std::string> options = {fmt::format("job-name={}", job.format),
                                      fmt::format("nodes={}", job.config.nodes),
                                      "ntasks-per-node=1"};
  if (job.hardware.gpu) options.push_back(fmt::format("gres=gpu:{}", ranks));
  if (job.hardware.gpu && ranks >= job.hardware.devices_per_node) {
    options.insert(options.end(), {"exclusive", "mem=0"});
  } else {
    const std::int64_t bytes = job.config.offload == Offload::none
                                   ? std::min(job.hardware.host_bytes, kUsualHostBytes)
                                   : job.hardware.host_bytes;
    options.push_back(fmt::format("cpus-per-task={}",
                                  ranks * (job.hardware.gpu ? kCoresPerRank : job.config.threads)));
    options.push_back(fmt::format("mem={}M", (ranks * bytes) >> 20));
  }
  options.insert(options.end(), {"time=60", "output=%x-%j.log"});
  return "#SBATCH --" + joined(options, "\n#SBATCH --") + "\n";
}

std::string exported_variables(const ExportJob& job) {
  std::string text;
  for (const auto& [name, value] : job.config.env) {
    const auto plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    job.require(std::ranges::all_of(name, plain) && !name.empty() && std::isdigit(name[0]) == 0,
                "the variable " + shell_word(name), "a shell's names are letters, digits and _");
    text += fmt::format("export {}={}\n", name, shell_word(value));
  }
  return text;
}

}  // namespace

std::vector<std::string> torchrun_command(const ExportJob& job, std::vector<std::string> program) {
  std::vector<std::string> words = {fmt::format("torchrun --nnodes {} --nproc-per-node {}",
                                                job.config.nodes, job.ranks_per_node())};
  words.emplace_back(job.config.nodes == 1 ? "--standalone"
                                           : R"(--rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" )"
                                             R"(--rdzv-endpoint "$MASTER_ADDR:$MASTER_PORT")");
  std::ranges::move(program, std::back_inserter(words));
  return words;
}

ExportedFile job_script(const ExportJob& job, const Export& exported) {
  const Launch& launch = exported.launch;
  std::string comments;
  for (const std::string& note : exported.notes) comments += "# " + quotable(note) + "\n";
  std::string text =
      fmt::format(kJobHead, strategy_label(job.config), comments + sbatch_options(job),
                  shell_word(job.folder), kJobScript);
  for (const std::string& line : launch.setup) text += line + "\n";
  std::vector<std::string> command = launch.command;
  if (launch.on_each_node) text += exported_variables(job);
  if (launch.on_each_node && job.config.nodes > 1) {
    text += kJobRendezvous;
    command.insert(command.begin(),
                   R"(srun --kill-on-bad-exit=1 )"
                   R"(${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})");
  }
  return {kJobScript, fmt::format("{}\nexec {} \"$@\"\n", text, joined(command, " \\\n  "))};
}

}  // namespace parorch
