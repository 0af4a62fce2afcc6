// parorch verify: shows that layouts train the same model as one rank does.
#include <fmt/format.h>

#include "orchestrator/cli/models.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/verify/verifier.hpp"

namespace parorch {
namespace {

std::string outcome_of(const Json& entry) {
  if (entry["ok"] == true) {
    return fmt::format("ok, loss within {:.1e}, gradients within {:.1e}",
                       entry["max_loss_error"].get<double>(),
                       entry["max_grad_error"].get<double>());
  }
  const std::string logs = text_field(entry, "logs");
  return "FAILED, " + text_field(entry, "error") + (logs.empty() ? "" : "\n    logs: " + logs);
}

int verify(Session& session, const Arguments& arguments) {
  fetch_config(session, arguments.keys);
  const std::vector<Check> checks = checks_for(arguments.keys, session.host.site(arguments.keys));
  announce_model(session, checks.front().layout);
  std::vector<RunTask> tasks;
  tasks.reserve(checks.size());
  for (const Check& check : checks) tasks.push_back(inspected_task(check.layout));
  check_runnable(session, tasks);
  for (const RunTask& task : tasks) require_startable(session, task);
  const std::filesystem::path folder = results_folder(arguments, "verify");
  require_writable(folder);

  Verifier verifier(session, folder);
  Json layouts = Json::array();
  std::size_t failed = 0;
  for (const Check& check : checks) {
    layouts.push_back(verifier.verify(check));
    failed += layouts.back()["ok"] == true ? 0 : 1;
    print_result(arguments, "",
                 fmt::format("[{}/{}] {}: {}\n", layouts.size(), checks.size(), check.name,
                             outcome_of(layouts.back())));
  }
  const Resolved& first = checks.front().layout;
  const std::string verdict = failed == 0 ? "every layout trains the same model as one rank"
                                          : fmt::format("{} of {} FAILED", failed, checks.size());
  print_result(arguments, json_text({{"ok", failed == 0}, {"layouts", layouts}}, 1) + "\n",
               fmt::format("{}, ranks {}: {}\n", first.model.name, first.config.ranks, verdict));
  return failed == 0 ? 0 : 1;
}

}  // namespace

Command verify_command() {
  return {"verify",
          "Check that parallel layouts give the loss and gradients of one GPU",
          {{"One layout of every kind", "parorch verify --ranks 4"},
           {"One layout", "parorch verify --tp 2 --pp 2"}},
          "verify.md",
          {{"--out", "DIR", "The folder for the ranks' logs [a new one under results/]"}},
          true,
          verify,
          Rest::nothing,
          {.without_topics = {KeyTopic::script},
           .without = {"stack", "duration", "repeat", "copies"},
           .defaults = {{"model", "tiny"},
                        {"warmup", "0"},
                        {"steps", "4"},
                        {"strategy", "with no key of a layout, one layout of every kind"},
                        {"ranks",
                         "as for run if tp × cp × pp × ep > 1, else every visible GPU if there are "
                         "several, else 4"}}}};
}

}  // namespace parorch
