#include "orchestrator/run/machine.hpp"

#include <fmt/format.h>

#include "common/base/words.hpp"
#include "orchestrator/process/spawn.hpp"

namespace parorch {

bool on_gpu(const RunTask& task) {
  return task.problem.empty() && task.run.config.backend == BackendKind::cuda;
}

Resources node_resources(Host& host, bool with_gpus, int jobs) {
  return {with_gpus ? host.gpus() : std::vector<Gpu>(), host.cores(), jobs};
}

const char* timing_of(Host& host, const RunTask& task) {
  if (task.projected) return "projected";
  return is_shared(host, task) ? "shared" : "measured";
}

void notice_sharing(Session& session, const RunTask& task, const Grant& grant) {
  const Config config = task.seated();
  if (on_gpu(task) && ranks_per_node(config) > std::ssize(grant.gpus)) {
    session.console.notice(
        fmt::format("{} ranks share {}: the results are right, but the times say nothing "
                    "of real speed (timing: shared)",
                    ranks_per_node(config), counted(grant.gpus.size(), "GPU")));
  } else if (config.copies == 1 && is_shared(session.host, task)) {
    session.console.notice(
        fmt::format("{} ranks outnumber the {} cores, so they slow each other (timing: shared)",
                    ranks_per_node(config), session.host.cores().size()));
  }
}

Json machine_of(Host& host, const RunTask& task, const Grant& grant) {
  Json machine = host.machine(task.run.config.backend);
  for (const Gpu& gpu : grant.gpus) {
    machine["devices"].push_back(
        {{"name", gpu.name.empty() ? Json() : Json(gpu.name)},
         {"memory_bytes", gpu.name.empty() ? Json() : Json(gpu.memory_bytes)},
         {"handle", gpu.handle}});
  }
  Json& settings = machine["nccl_settings"] = Json::object();
  for (const Variables& env : {inherited_environment(), task.run.config.env}) {
    for (const auto& [name, value] : env) {
      if (name.starts_with("NCCL_")) settings[name] = value;
    }
  }
  return machine;
}

bool is_shared(Host& host, const RunTask& task) {
  return timing_is_shared(task.seated(), on_gpu(task) ? host.gpus().size() : 0,
                          host.cores().size());
}

Json whole_machine(Host& host, const RunTask& task) {
  return machine_of(host, task, {.gpus = on_gpu(task) ? host.gpus() : std::vector<Gpu>()});
}

}  // namespace parorch
