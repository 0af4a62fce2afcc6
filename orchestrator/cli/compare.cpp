// parorch compare: why B is slower or faster than A.
#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/compare/findings.hpp"

namespace parorch::compare {
namespace {

int run(Session& session, const Arguments& arguments) {
  std::optional<double> limit;
  if (arguments.has("--fail-above")) limit = arguments.share("--fail-above", 0);
  const Findings findings =
      compare_paths(arguments.text("A"), arguments.text("B"), session.console.warnings());
  print_result(arguments, json_text(findings_json(findings), 2) + "\n", findings_text(findings));
  if (!limit) return 0;
  if (findings.broken > 0) {
    throw std::runtime_error(fmt::format("{} of what ended ok in A did not in B", findings.broken));
  }
  if (!findings.worst_change) throw std::runtime_error("nothing has a time in both A and B");
  if (*findings.worst_change <= *limit) return 0;
  throw std::runtime_error(fmt::format("B takes {:.1f}% longer than A, and the limit is {:g}%",
                                       100 * *findings.worst_change, 100 * *limit));
}

}  // namespace
}  // namespace parorch::compare

parorch::Command parorch::compare_command() {
  return {
      "compare",
      "Say why one run, machine or PyTorch profile is slower than another",
      {{"Two traces of PyTorch's profiler", "parorch compare fast.json.gz slow.json.gz"},
       {"Two sweeps, as a check in CI", "parorch compare results/old results/new --fail-above 5%"}},
      "compare.md",
      {{"A", "", "Results, a hardware profile, a PyTorch trace or table, or a folder of those"},
       {"B", "", "Another of the same kind; either may be - for standard input"},
       {"--fail-above", "PERCENT", "Exit 1 if B takes this much longer, or fails where A ran"}},
      false,
      compare::run};
}
