// parorch accept: a check of this node, as a record that `report` sets beside its peers'.
#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/accept/check.hpp"
#include "orchestrator/cli/running.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch {
namespace {

int accept(Session& session, const Arguments& arguments) {
  const NodeCheck& check = arguments.rest;
  if (check.empty() || std::ranges::count(check_commands(), check.front()) == 0) {
    throw InputError(fmt::format("accept takes one of {} first, as in: parorch accept probe",
                                 joined(check_commands())));
  }
  const Store store(sweep_folder(arguments, "nodes"), session.console.warnings());
  store.create();
  const NodeRecord record = run_check(session, check, store);
  std::vector<std::vector<std::string>> rows;
  for (const auto& reading : *record.readings) {
    rows.push_back({reading->name.text(),
                    reading->gpu.is_null() ? "" : "GPU " + reading->gpu.text(),
                    format_figure(reading->value.number()), reading->unit.text()});
  }
  std::string text =
      fmt::format("{} on {}: {}\n{}", check.front(), record.node.text(),
                  status_line(record.status, record.error), format_columns(rows, "llrl"));
  for (const auto& alarm : *record.alarms) text += "  alarm: " + alarm->text.text() + "\n";
  print_result(arguments, json_text(record_json(record), 1) + "\n",
               fmt::format("{}To set it beside its peers: parorch report {}\n", text,
                           shell_word(store.folder())));
  return record.status == Status::ok ? 0 : 1;
}

}  // namespace

Command accept_command() {
  return {"accept",
          "Run a check on this node, so that report can compare the nodes",
          {{"CHECK is probe, verify, comm, run or sweep", "parorch accept comm --ranks 4 --pairs"}},
          "acceptance.md",
          {{"--out", "DIR", "The results folder, which all the nodes may share [results/nodes]"}},
          false,
          accept,
          Rest::unknown,
          {},
          "CHECK [CHECK'S OPTIONS]"};
}

}  // namespace parorch
