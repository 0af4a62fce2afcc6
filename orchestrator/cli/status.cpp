// parorch status: how far a sweep has come.
#include <fmt/format.h>

#include "common/base/spelling.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/slurm/ledger.hpp"

namespace parorch {
namespace {

int status(Session& session, const Arguments& arguments) {
  constexpr std::size_t kMostListed = 20;
  const Records configs = config_states(Store(arguments.text("DIR"), session.console.warnings()));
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
      if (state == "failed") lines += fmt::format("    {}\n", outcome_line(config));
    }
    summary[state] = count;
    counts.push_back(fmt::format("{} {}", count, state));
  }
  summary["configs"] = configs;
  std::string text = fmt::format("{} configs: {}\n{}", configs.size(), joined(counts), lines);
  if (summary["lost"] > 0)
    text += "The same parorch sweep or parorch submit command runs the lost ones.\n";
  print_result(arguments, json_text(summary, 1) + "\n", text);
  return 0;
}

}  // namespace

Command status_command() {
  return {"status",
          "Show how far a sweep has come",
          "parorch status results/full",
          {{"DIR", "", "The sweep's results folder"}},
          false,
          status};
}

}  // namespace parorch
