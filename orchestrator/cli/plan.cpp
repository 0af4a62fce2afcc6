// parorch plan: every layout's memory and time, with nothing started.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "common/base/error.hpp"
#include "common/base/terminal.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/model/inventory.hpp"
#include "common/plan/fit.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/cli/models.hpp"
#include "orchestrator/plan/export_files.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {
namespace {

using Plan = std::vector<PlannedLayout>;

Hardware hardware_to_plan_for(Session& session, const Arguments& arguments) {
  if (arguments.has("--hardware")) return load_hardware(arguments.text("--hardware"));
  if (const std::vector<Gpu>& gpus = session.host.gpus(); !gpus.empty()) {
    if (auto known = hardware_of_device(gpus.front().name)) return *known;
  }
  throw InputError(
      fmt::format("plan needs --hardware: one of {}, or a file that describes a cluster or is from "
                  "parorch probe",
                  joined(built_in_hardware_names())));
}

/// The given keys, and those that follow from the hardware.
Json keys_on(const Hardware& hardware, const Json& given) {
  Json keys = Json::object();
  for (const auto& item : given.items()) {
    if (!item.value().is_null()) keys[item.key()] = item.value();
  }
  if (!keys.contains("ranks")) throw InputError("plan needs --ranks: how many devices to plan for");
  if (keys.contains("command")) {
    throw InputError(
        "a prediction holds only for the built-in worker; plan without --command, and run the "
        "sweep from --emit with it");
  }
  const char* backend = hardware.gpu ? "cuda" : "cpu";
  if (keys.value("backend", backend) != backend) {
    throw InputError(
        fmt::format("{} is a profile of backend {}; leave out --backend, or use a "
                    "profile from parorch probe --backend {}",
                    hardware.name, backend, text_field(keys, "backend")));
  }
  keys["backend"] = backend;
  if (!hardware.gpu) keys.emplace("threads", hardware.threads);
  const int ranks = keys["ranks"];
  auto nodes = static_cast<int>(ceil_div(ranks, hardware.devices_per_node));
  while (ranks % nodes != 0) ++nodes;
  if (nodes > 1 && hardware.gpu) keys.emplace("nodes", nodes);
  return keys;
}

/// About a second's work for a node's ranks, and more for a job that costs more.
std::int64_t most_instructions(const Arguments& arguments, const Config& config) {
  if (arguments.has("--all")) return std::numeric_limits<std::int64_t>::max();
  return std::clamp<std::int64_t>(std::int64_t{100'000} * config.ranks, 2'500'000, 18'000'000);
}

std::string table_of(std::span<const PlannedLayout> plan) {
  const bool offloads = plan.front().config.offload != Offload::none;
  std::vector<std::vector<std::string>> rows = {{"layout", "micro", "with", "GB", "param", "grads",
                                                 "optim", "activ", "step ms", "exposed", "bubble"}};
  if (offloads) {
    rows[0].back() = "offload";
    rows[0].emplace_back("host");
  }
  for (const auto& [config, prediction] : plan) {
    std::vector<std::string> with;
    if (config.shard_group_size() < config.dp_cp())
      with.push_back(fmt::format("sh{}", config.shard_group_size()));
    if (config.recompute == Recompute::full)
      with.push_back(config.recompute_layers ? fmt::format("rc{}", *config.recompute_layers)
                                             : "rc");
    if (config.recompute == Recompute::selective) with.emplace_back("sel");
    if (config.sequence_parallel) with.emplace_back("sp");
    if (config.virtual_stages > 1) with.push_back(fmt::format("v{}", config.virtual_stages));
    if (config.pp > 1 && config.pipeline_schedule == PipelineSchedule::zero_bubble)
      with.emplace_back("zb");
    auto& row = rows.emplace_back(std::vector<std::string>{
        strategy_label(config), std::to_string(config.micro_batch), joined(with, " ")});
    const auto add_gb = [&](std::int64_t bytes) {
      row.push_back(fmt::format("{:.1f}", static_cast<double>(bytes) / 1e9));
    };
    add_gb(prediction.device_bytes);
    const auto& [weights, gradients, optimizer, activations, buffers] =
        prediction.stages[prediction.fullest].kind_bytes;
    for (const std::int64_t bytes : {weights, gradients, optimizer, activations + buffers})
      add_gb(bytes);
    const SimulatedStep& time = prediction.time;
    for (const double ms :
         {time.step_ms, time.exposed_communication_ms, offloads ? time.offload_ms : time.bubble_ms})
      row.push_back(fmt::format("{:.{}f}", ms, time.step_ms < 10 ? 2 : 1));
    if (!prediction.fits) *(row.end() - 3) = "OOM";
    if (offloads) add_gb(prediction.host_bytes);
  }
  return format_columns(rows, "lrlrrrrrrrrr");
}

std::string more_ranks_advice(const Resolved& run, const Json& fixed, const Hardware& hardware,
                              std::string_view but) {
  const auto fit = fit_on_more_ranks(
      run.config, run.model, fixed,
      [&](const Config& c, int groups) { return room_bytes(c, hardware, groups); });
  const char* unit = hardware.gpu ? "GPU" : "rank";
  const std::string verdict =
      fmt::format("Nothing fits on {}{}", counted(run.config.ranks, unit), but);
  if (!fit) return verdict + ", nor on more; hold fewer keys fixed, or lower --seq.\n";
  return fmt::format("{0}. {1} {2}s would do: plan again with --ranks {1}, where {3} fits.\n",
                     verdict, fit->config.ranks, unit, flags_of(layout_keys(fit->config)));
}

/// Empty unless the host's memory is all that a layout lacks.
std::string host_advice(const Plan& plan, const Hardware& hardware) {
  std::optional<std::int64_t> least_bytes;
  for (const PlannedLayout& layout : plan) {
    const Prediction& prediction = layout.prediction;
    const StageMemory& memory = prediction.stages[prediction.fullest];
    if (prediction.host_bytes > 0 &&
        memory.arena_bytes <= room_bytes(layout.config, hardware, memory.groups))
      least_bytes = std::min(least_bytes.value_or(prediction.host_bytes), prediction.host_bytes);
  }
  if (!least_bytes || !hardware.gpu) return "";
  return fmt::format(
      "Offload needs at least {} of host memory a GPU, and the profile has {}; if yours has more, "
      "give --host-memory.\n",
      format_bytes(*least_bytes), format_bytes(hardware.host_bytes));
}

void explain_routing(Session& session, const Resolved& run) {
  const Config& config = run.config;
  if (!run.model.has_experts()) {
    for (const char* key : kRoutingKeys) {
      if (run.given.contains(key))
        session.console.notice(fmt::format("{} does nothing in a model without experts", key));
    }
  } else if (config.routing == Routing::balanced) {
    if (run.given.contains("routing")) return;
    session.console.notice(
        "the model has no weights, so every expert gets the same number of tokens; to plan a real "
        "training, pass --routing learned");
  } else if (config.capacity_factor == 0 &&
             (run.given.contains("ep") ? config.ep : config.ranks) > 1) {
    session.console.notice(
        "with learned routing, messages between expert-parallel ranks are sized for the worst "
        "case, "
        "which drops no token but costs memory and time; --capacity-factor 1.25 bounds them, and "
        "drops what exceeds it");
  }
}

bool any_fits(const Plan& plan) { return plan.front().prediction.fits; }

/// Returns what to say of the files.
std::string write_files(const Arguments& arguments, const Json& keys, const ModelSpec& model,
                        const Hardware& hardware, std::span<const PlannedLayout> fitting) {
  constexpr int kUsualEmitted = 5;
  std::string text;
  if (arguments.has("--export")) {
    const Config& best = fitting.front().config;
    text += write_export(arguments.text("--export"), best.stack, best, model, hardware);
  }
  if (const std::string path = arguments.text("--emit-deepspeed"); !path.empty())
    text += write_deepspeed_config(path, fitting);
  if (const std::string path = arguments.text("--emit"); !path.empty()) {
    const auto count =
        std::min<std::size_t>(fitting.size(), arguments.count("--top", kUsualEmitted, 1));
    text += write_sweep(path, keys, fitting.first(count));
  }
  return text;
}

std::string plan_json(std::span<const PlannedLayout> plan, std::int64_t parameters) {
  Records entries;
  for (const auto& [config, prediction] : plan) {
    entries.push_back(
        {{"config", config}, {"strategy", strategy_label(config)}, {"parameters", parameters}});
    entries.back().update(prediction_json(config, prediction));
  }
  return array_text(entries);
}

int plan(Session& session, const Arguments& arguments) {
  constexpr int kUsualRows = 20;
  constexpr int kMostThreads = 8;
  const auto top = static_cast<std::size_t>(arguments.count("--top", kUsualRows, 1));
  for (const char* flag : {"--emit", "--emit-deepspeed"}) {
    if (arguments.has(flag)) file_to_write(flag, arguments.text(flag));
  }
  if (arguments.has("--export")) require_export_folder(arguments.text("--export"));
  Hardware hardware = hardware_to_plan_for(session, arguments);
  if (arguments.has("--host-memory"))
    hardware.host_bytes = arguments.read("--host-memory", "", read_bytes);
  Json keys = keys_on(hardware, arguments.keys);
  fetch_config(session, keys);
  const Resolved run = resolve_defaults(keys);
  announce_model(session, run);
  const Config& base = run.config;
  keys["model"] = base.model;
  if (!base.tokens.empty()) keys["tokens"] = base.tokens;
  if (!base.adapter.empty()) keys["adapter"] = base.adapter;
  explain_routing(session, run);
  std::vector<Config> layouts = legal_layouts(base, run.model, keys);
  if (layouts.empty()) {
    throw InputError("no layout has these keys: " +
                     layout_problem(base, run.model).value_or("they rule each other out"));
  }
  const auto ranked = [&] {
    return rank_layouts(layouts, run.model, hardware, most_instructions(arguments, base),
                        std::min(kMostThreads, static_cast<int>(session.host.cores().size())));
  };
  Plan all = ranked();
  std::string advice;
  if (!any_fits(all) && keys.contains("offload")) {
    advice = host_advice(all, hardware);
    if (advice.empty()) advice = more_ranks_advice(run, keys, hardware, "");
  } else if (!any_fits(all)) {
    for (Config& layout : layouts) layout.offload = Offload::optimizer;
    Plan offloaded = ranked();
    const bool helps = any_fits(offloaded);
    advice = more_ranks_advice(run, keys, hardware, helps ? " without offload" : "") +
             (helps ? "" : host_advice(offloaded, hardware));
    if (helps) all = std::move(offloaded);
  }
  const auto fitting = std::span(all).first(
      std::ranges::count_if(all, [](const PlannedLayout& p) { return p.prediction.fits; }));
  const auto best = std::span(all).first(std::min(top, all.size()));
  const auto shown = arguments.has("--all") && !arguments.has("--top") ? std::span(all) : best;

  std::string text = fmt::format(
      "{} on {} × {} ({}), global batch {}, seq {}{}; times are predicted\n{}", run.model.name,
      base.ranks, hardware.name,
      format_bytes(base.memory_limit_bytes > 0 ? base.memory_limit_bytes : hardware.memory_bytes),
      base.global_batch, base.seq,
      all.front().config.offload == Offload::none
          ? ""
          : ", offload " + plain_text(Json(all.front().config)["offload"]),
      table_of(shown));
  text +=
      fmt::format("{} legal layouts: {} simulated, {} of those fit{}.\n", layouts.size(),
                  all.size() < layouts.size() ? fmt::format("the {} most promising", all.size())
                                              : std::string("all"),
                  fitting.size(), shown.size() < layouts.size() ? "; --all lists every one" : "");
  for (const auto& [figures, source] : hardware.sources)
    text += fmt::format("  {}: {}\n", figures, source);
  text += advice;
  if (!fitting.empty()) {
    text += write_files(arguments, keys, run.model, hardware, fitting);
    keys.update(layout_keys(fitting.front().config));
    text += fmt::format("Fastest: parorch run {}\n", flags_of(keys));
  }
  print_result(arguments,
               arguments.has("--json") ? plan_json(arguments.has("--top") ? best : std::span(all),
                                                   parameter_count(run.model))
                                       : "",
               text);
  if (fitting.empty() &&
      (arguments.has("--export") || arguments.has("--emit") || arguments.has("--emit-deepspeed")))
    throw std::runtime_error("no file is written, since no layout fits");
  return 0;
}

}  // namespace

Command plan_command() {
  return {"plan",
          "List the layouts of a config, whether each fits and how fast it should be; runs nothing",
          "parorch plan --model 6.7B --ranks 4 --hardware A40",
          {{"--hardware", "NAME|FILE",
            joined(built_in_hardware_names()) +
                ", or a file of a cluster or from parorch probe [this GPU's]"},
           {"--host-memory", "SIZE", "The host's memory for each GPU, for offload [the profile's]"},
           {"--top", "K", "Only the best K layouts [20 in the table, 5 with --emit]"},
           {"--all", "", "Simulate and list every layout, however long it takes"},
           {"--export", "DIR", "Write the best layout as files that its stack launches"},
           {"--emit", "FILE", "Write a sweep file of the best layouts"},
           {"--emit-deepspeed,--deepspeed", "FILE",
            "Write the best layout without tp, pp or ep as a DeepSpeed config"}},
          true,
          plan,
          Rest::nothing,
          {.without = {"command", "params", "launcher", "measure", "step_pattern"},
           .defaults = {{"ranks", "must be given"},
                        {"backend", "the profile's"},
                        {"nodes", "as many as the profile needs"},
                        {"strategy", "each"},
                        {"tp", "each"},
                        {"pp", "each"},
                        {"cp", "each that leaves a rank 4096 tokens"},
                        {"ep", "each"},
                        {"shard_ranks", "all, and a node's"},
                        {"recompute_layers", "all, and just enough to fit"},
                        {"pipeline_schedule", "each"},
                        {"micro_batch", "each"},
                        {"recompute", "each"},
                        {"sequence_parallel", "each"},
                        {"virtual_stages", "each"}}}};
}

}  // namespace parorch
