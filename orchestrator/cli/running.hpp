// The options that the commands which run configs have in common.
#pragma once

#include <optional>

#include "orchestrator/cli/command.hpp"
#include "orchestrator/record/output_file.hpp"
#include "orchestrator/run/runner.hpp"

namespace parorch {

Option sweep_out_option();
Option output_option();
Option retries_option();
Option retry_option();
Option jobs_option();
Option dry_run_option();
Option hardware_option();
Option project_option();
Option skip_oom_option();
Option deepspeed_option();

/// The keys that were typed, over those of --deepspeed-config. Throws InputError.
Json keys_with_deepspeed(Session& session, const Arguments& arguments);

/// From --retry, --retries, --jobs and --skip-oom. Throws InputError.
RunPolicy policy_of(const Arguments& arguments);

/// --output, checked before anything starts. Throws InputError.
std::optional<OutputFile> output_of(const Arguments& arguments);

/// --out, or else a new folder under results/.
std::filesystem::path results_folder(const Arguments& arguments, const std::string& command);

/// --out, or else results/NAME.
std::filesystem::path sweep_folder(const Arguments& arguments, const std::string& name);

}  // namespace parorch
