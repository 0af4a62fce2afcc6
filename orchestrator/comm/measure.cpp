#include "orchestrator/comm/measure.hpp"

#include <fmt/format.h>

#include "orchestrator/comm/health.hpp"
#include "orchestrator/comm/records.hpp"
#include "orchestrator/record/record.hpp"
#include "orchestrator/record/record_json.hpp"
#include "orchestrator/run/machine.hpp"
#include "orchestrator/run/runner.hpp"

namespace parorch::comm {

CollectiveRecords measure(Session& session, const Task& task, const Store& store,
                          std::optional<Hardware> hardware) {
  const std::string name = fmt::format("comm-{}-{}", safe_file_name(task.name), task.group);
  const std::filesystem::path folder = store.begin_attempt(name);
  const std::string started = timestamp();
  const RunTask group = group_task(task);
  const GroupOutcome outcome = run_group(session, group, folder, task.name);

  Json machine = whole_machine(session.host, group);
  add_machine(machine, outcome);
  CollectiveRecords records = measured_records(task, outcome, folder);
  for (CollectiveRecord& record : records) {
    record.timing = std::string(timing_of(session.host, group));
    record.machine = machine;
    record.started = started;
    record.logs = folder.lexically_relative(store.folder()).string();
  }
  judge(records, task, outcome);
  if (!hardware && !machine["devices"].empty())
    hardware = hardware_of_device(text_field(machine["devices"][0], "name"));
  if (hardware) compare_with_profile(records, task, *hardware);
  Store::save_all(folder, records_json(records));
  return records;
}

}  // namespace parorch::comm
