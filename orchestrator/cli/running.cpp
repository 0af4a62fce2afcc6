#include "orchestrator/cli/running.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"
#include "common/config/deepspeed.hpp"

namespace parorch {

Option sweep_out_option() {
  return {"--out", "DIR", "The results folder [results/ and the sweep's name]"};
}

Option output_option() {
  return {"--output", "FILE", "Add the records to the JSON array in this file"};
}

Option retries_option() {
  return {"--retries", "N", "Try again at once after NCCL-crash or timeout, up to N times"};
}

Option retry_option() {
  return {"--retry", "STATUS,...", "Run again the configs that ended so, such as OOM,timeout"};
}

Option jobs_option() {
  return {"--jobs", "N", "Run up to N configs side by side, on their own GPUs and cores"};
}

Option dry_run_option() {
  return {"--dry-run,--dry_run", "", "Run each layout for a few steps on the tiny model"};
}

Option hardware_option() {
  return {"--hardware", "NAME|FILE",
          "The GPU or cluster to predict for, such as A100; see plan --help [this machine's GPU]"};
}

Option project_option() {
  return {"--project", "",
          "Run a job of any size on one GPU: one rank of each pipeline stage, with modelled "
          "communication"};
}

Option deepspeed_option() {
  return {"--deepspeed-config,--deepspeed_config", "FILE",
          "Take the stage, batch, optimizer and offload from a DeepSpeed JSON"};
}

Json keys_with_deepspeed(Session& session, const Arguments& arguments) {
  if (!arguments.has("--deepspeed-config")) return arguments.keys;
  const std::string path = arguments.text("--deepspeed-config");
  const DeepSpeedImport found =
      import_deepspeed(path, arguments.keys, session.host.site(arguments.keys));
  if (!found.unused.empty())
    session.console.notice(
        fmt::format("not used from {}:\n  {}", path, joined(found.unused, "\n  ")));
  for (const std::string& setting : found.assumed)
    session.console.notice(fmt::format("{} is read with DeepSpeed's {}", path, setting));
  return found.keys;
}

Option skip_oom_option() {
  return {"--skip-oom", "",
          "Record a config that is certain not to fit as OOM, without running it"};
}

RunPolicy policy_of(const Arguments& arguments) {
  RunPolicy policy{.skip_oom = arguments.has("--skip-oom"),
                   .retries = arguments.count("--retries", 0, 0),
                   .jobs = arguments.count("--jobs", 1, 1)};
  for (const std::string& name : split(joined(arguments.all("--retry"), ","), ',')) {
    if (const auto status = parse_status(name)) {
      policy.retry.insert(*status);
      continue;
    }
    std::vector<std::string> names;
    for (int i = 0; i <= static_cast<int>(Status::invalid); ++i)
      names.emplace_back(status_name(static_cast<Status>(i)));
    throw InputError(
        fmt::format("--retry has the unknown status \"{}\"; {}", name, suggestion(name, names)));
  }
  return policy;
}

std::optional<OutputFile> output_of(const Arguments& arguments) {
  if (!arguments.has("--output")) return std::nullopt;
  return OutputFile(arguments.text("--output"));
}

std::filesystem::path results_folder(const Arguments& arguments, const std::string& command) {
  if (arguments.has("--out")) return arguments.text("--out");
  return new_results_folder(command);
}

std::filesystem::path sweep_folder(const Arguments& arguments, const std::string& name) {
  return arguments.text("--out", "results/" + safe_file_name(name));
}

}  // namespace parorch
