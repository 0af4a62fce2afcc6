#include "orchestrator/cli/planning.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/plan/export_files.hpp"

namespace parorch {
namespace {

Hardware named_or_own_hardware(Session& session, const Arguments& arguments) {
  if (arguments.has("--hardware")) return load_hardware(arguments.text("--hardware"));
  if (const std::vector<Gpu>& gpus = session.host.gpus(); !gpus.empty()) {
    if (auto known = hardware_of_device(gpus.front().name)) return *known;
  }
  throw InputError(
      fmt::format("--hardware is needed, to say which GPU this is for: one of {}, or a file that "
                  "describes a cluster or is from "
                  "parorch probe",
                  joined(built_in_hardware_names())));
}

void explain_routing(Session& session, const Resolved& run) {
  const Config& config = run.config;
  if (!run.model.has_experts()) {
    for (const char* key : kRoutingKeys) {
      if (run.given.contains(key))
        session.console.notice(fmt::format("{} does nothing in a model without experts", key));
    }
  } else if (config.routing == Routing::balanced) {
    if (run.given.contains("routing") || config.stack_profile) return;
    session.console.notice(
        "the model has no weights, so every expert gets the same number of tokens; to plan a real "
        "training, pass --routing learned");
  } else if (!config.stack_profile && config.capacity_factor == 0 &&
             (run.given.contains("ep") ? config.ep : config.ranks) > 1) {
    session.console.notice(
        "with learned routing, messages between expert-parallel ranks are sized for the worst "
        "case, which drops no token but costs memory and time; --capacity-factor 1.25 bounds them, "
        "and drops what exceeds it");
  }
}

}  // namespace

Option host_memory_option() {
  return {"--host-memory", "SIZE", "The host's memory for each GPU, for offload [the profile's]"};
}

std::vector<Option> prediction_options() {
  return {{"--hardware", "NAME|FILE",
           joined(built_in_hardware_names()) +
               ", or a file of a cluster or from parorch probe [this GPU's]"},
          host_memory_option(),
          {"--train-tokens", "N", "Tokens of the whole training, such as 1T, for its days"},
          {"--price", "X", "Of one GPU-hour, for the training's cost"}};
}

Hardware hardware_to_plan_for(Session& session, const Arguments& arguments) {
  Hardware hardware = named_or_own_hardware(session, arguments);
  if (arguments.has("--host-memory"))
    hardware.host_bytes = arguments.read("--host-memory", "", read_bytes);
  return hardware;
}

void announce_job(Session& session, const Json& keys, const Hardware& hardware) {
  fetch_config(session, keys);
  const Resolved run = job_on(hardware, keys).run;
  const Config& config = run.config;
  if (config.stack_profile && !hardware.gpu) {
    throw InputError(fmt::format("the profile of stack {} is for GPUs, and {} is a CPU's",
                                 config.stack_profile->name, hardware.name));
  }
  announce_model(session, run);
  if (hardware.gpu && config.ranks / config.nodes > hardware.devices_per_node) {
    session.console.warning(
        fmt::format("{} puts {} ranks on a node, and {} has {} GPUs; if your nodes are larger, "
                    "describe them in a --hardware file, with gpus_per_node",
                    flags_of({{"nodes", config.nodes}}), config.ranks / config.nodes, hardware.name,
                    hardware.devices_per_node));
  }
  explain_routing(session, run);
}

std::string export_for_stack(const std::string& folder, const Config& layout,
                             const PlannedJob& job) {
  const Stack& stack = stack_of(layout);
  if (stack.export_format.empty()) {
    throw InputError(fmt::format(
        "the profile of stack {} names no launch files; give it a base, or an export", stack.name));
  }
  return write_export(folder, stack.export_format, layout, job.run.model, job.hardware);
}

int planning_threads(Session& session) {
  constexpr int kMostThreads = 8;
  return std::min(kMostThreads, static_cast<int>(session.host.cores().size()));
}

}  // namespace parorch
