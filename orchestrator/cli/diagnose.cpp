// parorch diagnose: why a job that parorch did not start has failed.
#include <fmt/format.h>
#include <unistd.h>

#include "common/base/error.hpp"
#include "common/base/terminal.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/diagnose/diagnosis.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"

namespace parorch::diagnose {
namespace {

Json diagnosis_json(const Diagnosis& diagnosis) {
  const Verdict& verdict = diagnosis.verdict;
  TrainingRecord record;
  record.status = verdict.status;
  if (verdict.status != Status::ok) {
    record.error = verdict.error;
    record.failure = failure_of({.failure = verdict.failure});
  }
  const Json whole = record_json(record);
  Json json = Json::object();
  for (const char* name : {"status", "error", "failure"}) json[name] = field(whole, name);
  json["notes"] = diagnosis.notes;
  return json;
}

std::string culprit_text(const Failure& failure) {
  if (failure.rank) {
    return fmt::format("rank {}{}", *failure.rank,
                       failure.host ? " on " + *failure.host : "; the log does not name its host");
  }
  return failure.host ? *failure.host + "; the log does not single out a rank"
                      : "the log does not single out a rank or a host";
}

std::string diagnosis_text(const Diagnosis& diagnosis) {
  const Verdict& verdict = diagnosis.verdict;
  const auto entry = [](const char* label, const std::string& text) {
    return paragraph(text, fmt::format("{:11}", label));
  };
  std::string text =
      entry("status", verdict.status == Status::ok ? "ok: the log shows no failure"
                                                   : std::string(status_name(verdict.status)));
  if (verdict.status != Status::ok) {
    text += entry("at fault", culprit_text(verdict.failure)) + entry("cause", verdict.error);
    // Not wrapped, so that each can be searched for.
    text += "evidence\n";
    for (const std::string& line : verdict.failure.evidence)
      text += fmt::format("    | {}\n", printable(line));
    text += entry("what to do", verdict.failure.hint);
  }
  for (const std::string& note : diagnosis.notes) text += entry("note", note);
  return text;
}

int run(Session& /*session*/, const Arguments& arguments) {
  std::vector<std::string> paths = arguments.all("LOG");
  if (paths.empty() && isatty(STDIN_FILENO) != 0)
    throw InputError("name a job's log, or pipe it in: parorch diagnose slurm-123.out");
  if (paths.empty()) paths = {"-"};
  const Diagnosis diagnosis = diagnose_logs(paths);
  print_result(arguments, json_text(diagnosis_json(diagnosis), 2) + "\n",
               diagnosis_text(diagnosis));
  return 0;
}

}  // namespace
}  // namespace parorch::diagnose

parorch::Command parorch::diagnose_command() {
  return {.name = "diagnose",
          .summary = "Say from its logs why any training job failed, and on which rank",
          .examples = {{"One log of all ranks", "parorch diagnose slurm-123.out"},
                       {"A folder with a log for each rank", "parorch diagnose logs"}},
          .manual_page = "diagnose.md",
          .options = {{"LOG", "?...",
                       "One job's files, gzipped or not, or folders; - is standard input"}},
          .run = diagnose::run};
}
