// parorch merge: result files and folders into one array.
#include <fmt/format.h>
#include <unistd.h>

#include "common/base/words.hpp"
#include "orchestrator/cli/report.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/comm/results.hpp"
#include "orchestrator/report/report.hpp"

namespace parorch {
namespace {

int merge(Session& session, const Arguments& arguments) {
  const Warn warn = session.console.warnings();
  const std::vector<std::string> paths = arguments.all("PATH");
  const Records records = comm::read_results({paths.begin(), paths.end()}, warn).records;
  if (records.empty()) warn("found no records");

  const auto output = output_of(arguments);
  std::string page_line;
  if (arguments.has("--out")) {
    const Store store(arguments.text("--out"), warn);
    store.create();
    store.write_results(records);
    page_line = leave_report(session, store);
  }
  if (output) output->add(records);
  const bool piped = !output && !arguments.has("--out") && isatty(STDOUT_FILENO) == 0;
  if (arguments.has("--json") || piped) {
    print(array_text(records));
  } else {
    print(fmt::format("{}{}\n{}", terminal_text(report::Report("", records)),
                      counted(records.size(), "record"), page_line));
  }
  return 0;
}

}  // namespace

Command merge_command() {
  return {"merge",
          "Merge result files and folders into one JSON array",
          {{"A sweep's folder and a file from elsewhere",
            "parorch merge results/full old/h100.json --output all.json"}},
          "results.md",
          {{"PATH", "...", "Files and folders: ours, parallelism-benchmark's and nccl-tests'"},
           {"--out", "DIR", "Merge the records into this folder's results.json and report.html"},
           output_option()},
          false,
          merge};
}

}  // namespace parorch
