// Records as text for a terminal.
#pragma once

#include <string>

#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

/// `peak_gpu_mem_gb`, or the first rank's, which is all that parallelism-benchmark's older records
/// have.
std::optional<double> peak_memory_gb(const TrainingRecord& record);

/// Whether the record is of an outside program.
bool is_command(const TrainingRecord& record);

/// Whether its optimizer changes the mathematics, so that it is not to be ranked with exact ones.
bool is_approximate(const TrainingRecord& record);

/// Whether that key of its `config` says anything of the run. A command's defaults do not.
bool chose_key(const TrainingRecord& record, const std::string& name);

/// Its `config`, with null for the others.
Json chosen_config(const TrainingRecord& record);

/// Its `strategy`, or for a command that was given none, the degrees or its script's name.
std::string layout_name(const TrainingRecord& record);

/// At least three digits that count. These three give "-" for a figure that was not obtained.
std::string format_figure(const std::optional<double>& value);
std::string format_percent(const std::optional<double>& part);
std::string format_gigabytes(const std::optional<double>& gigabytes);

/// For each config, "key=value" for the keys in which the configs differ, but for the model and the
/// layout, which are shown anyway.
std::vector<std::string> distinguishing_keys(const Records& configs);

/// Over fresh groups, kinds of step and copies; empty unless there were several.
std::string repeats_line(const TrainingRecord& record);

/// The status, then the speed and memory or else the error.
std::string outcome_line(const TrainingRecord& record);

/// The status, and the error unless it is ok.
std::string status_line(const Field<Status>& status, const Text& error);

/// The outcome of one config at length: with the hint and evidence of a failure.
std::string format_record(const TrainingRecord& record);

}  // namespace parorch
