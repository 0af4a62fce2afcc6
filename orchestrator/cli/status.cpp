// parorch status: how far a sweep has come.
#include <fmt/format.h>

#include <fstream>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/run/runner.hpp"
#include "orchestrator/slurm/ledger.hpp"
#include "orchestrator/slurm/script.hpp"

namespace parorch {
namespace {

/// A job that is refused on its node, as for want of a module, leaves only its log.
std::string logs_advice(const Store& store) {
  const auto submissions = numbered_folders(store.folder() / kSubmissionsFolder);
  if (submissions.empty()) return "";
  std::string text = fmt::format("The jobs' logs are in {}\n", submissions.back().string());
  for (const auto& entry : std::filesystem::directory_iterator(submissions.back())) {
    if (entry.path().extension() != ".log") continue;
    std::ifstream log(entry.path());
    for (std::string line; std::getline(log, line);) {
      if (line.starts_with("parorch: ") && !line.ends_with(Interrupted(0).what()))
        return text +
               paragraph(entry.path().filename().string() + ": " + quotable(line, 1000), "  ", 2);
    }
  }
  return text;
}

int status(Session& session, const Arguments& arguments) {
  constexpr std::size_t kMostListed = 20;
  const Store store(arguments.text("DIR"), session.console.warnings());
  const Records configs = config_states(store);
  Json summary = {{"total", configs.size()}};
  std::vector<std::string> counts;
  std::string lines;
  for (const std::string state : {"done", "failed", "running", "waiting", "lost"}) {
    std::size_t count = 0;
    for (const Json& config : configs) {
      if (config["state"] != state || ++count > kMostListed || state == "done" ||
          state == "waiting")
        continue;
      lines += fmt::format("  {:9}{}\n", state, text_field(config, "name"));
      if (state == "failed")
        lines +=
            fmt::format("    {}  {}\n", text_field(config, "status"), text_field(config, "error"));
    }
    summary[state] = count;
    counts.push_back(fmt::format("{} {}", count, state));
  }
  summary["configs"] = configs;
  std::string text =
      fmt::format("{}: {}\n{}", counted(configs.size(), "config"), joined(counts), lines);
  if (summary["lost"] > 0)
    text += "The same parorch sweep or parorch submit command runs the lost ones.\n" +
            logs_advice(store);
  print_result(arguments, json_text(summary, 1) + "\n", text);
  return 0;
}

}  // namespace

Command status_command() {
  return {"status",
          "Show how far a sweep has come, and what its Slurm jobs are doing",
          {{"While it runs, or afterwards", "parorch status results/full"}},
          "slurm.md",
          {{"DIR", "", "The sweep's results folder"}},
          false,
          status};
}

}  // namespace parorch
