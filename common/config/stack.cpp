#include "common/config/stack.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "common/base/built_in.hpp"
#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr int kStackSchema = 1;

constexpr std::array kBuiltInStacks = {
#include "built_in_stacks.inc"
};

constexpr std::array kStrategyNames = {"zero0", "zero1", "zero2", "zero3"};

struct Feature {
  const char* name;
  bool Stack::*offered;
  bool (*used)(const Config&);
};

constexpr std::array<Feature, 11> kFeatures = {{
    {"tp", &Stack::tp, [](const Config& c) { return c.tp > 1; }},
    {"pp", &Stack::pp, [](const Config& c) { return c.pp > 1; }},
    {"cp", &Stack::cp, [](const Config& c) { return c.cp > 1; }},
    {"ep", &Stack::ep, [](const Config& c) { return c.ep > 1; }},
    {"sequence_parallel", &Stack::sequence_parallel,
     [](const Config& c) { return c.sequence_parallel; }},
    {"virtual_stages", &Stack::virtual_stages,
     [](const Config& c) { return c.virtual_stages > 1; }},
    {"zero-bubble", &Stack::zero_bubble,
     [](const Config& c) {
       return c.pp > 1 && c.pipeline_schedule == PipelineSchedule::zero_bubble;
     }},
    {"shard_ranks", &Stack::shard_ranks,
     [](const Config& c) { return c.shard_group_size() < c.dp_cp(); }},
    {"recompute_layers", &Stack::recompute_layers,
     [](const Config& c) { return c.recompute == Recompute::full && c.recompute_layers; }},
    {"offload", &Stack::offload, [](const Config& c) { return c.offload != Offload::none; }},
    {"fp8", &Stack::fp8, [](const Config& c) { return c.fp8; }},
}};

using FieldReaders = std::map<std::string, std::function<void(const Json&)>>;

template <class Read>
void for_each_word(const Json& list, Read read) {
  if (!list.is_array()) throw InputError("must be a list, not " + plain_text(list));
  for (const Json& word : list) read(word);
}

void add_layout_fields(Stack& stack, FieldReaders& fields) {
  fields["strategies"] = [&](const Json& list) {
    stack.strategies.clear();
    for_each_word(list, [&](const Json& word) {
      stack.strategies.push_back(
          static_cast<Strategy>(read_choice(word, {kStrategyNames.begin(), kStrategyNames.end()})));
    });
    if (list.empty()) throw InputError("must name a strategy, such as zero0");
  };
  fields["features"] = [&](const Json& list) {
    std::vector<std::string> names;
    for (const Feature& feature : kFeatures) {
      names.emplace_back(feature.name);
      stack.*feature.offered = false;
    }
    for_each_word(list, [&](const Json& word) {
      stack.*kFeatures.at(read_choice(word, names)).offered = true;
    });
  };
  fields["selective"] = [&](const Json& word) {
    stack.selective = static_cast<Stack::Selective>(
        read_choice(word, {"unsupported", "elementwise", "attention", "every-other-matmul"}));
  };
  fields["grad_dtype"] = [&](const Json& word) {
    stack.grad_dtype = read_choice(word, {"fp32", "bf16"}) == 0 ? DType::fp32 : DType::bf16;
  };
  fields["export"] = [&](const Json& word) {
    const std::vector<std::string> names = built_in_stack_names();
    stack.export_format = names.at(read_choice(word, names));
  };
}

FieldReaders fields_of(Stack& stack) {
  FieldReaders fields;
  add_layout_fields(stack, fields);
  const auto flag = [&](const char* name, bool& member) {
    fields[name] = [&member](const Json& value) { member = read_boolean(value); };
  };
  const auto figure = [&](const char* name, double& member, double least, double most) {
    fields[name] = [&member, least, most](const Json& value) {
      member = read_number(value, least);
      if (member > most) throw InputError(fmt::format("must be at most {}, not {}", most, member));
    };
  };
  flag("shards_by_default", stack.shards_by_default);
  flag("tp_is_sequence_parallel", stack.tp_is_sequence_parallel);
  flag("interleaves_whole_rounds", stack.interleaves_whole_rounds);
  flag("fills_pipeline", stack.fills_pipeline);
  flag("ep_takes_tp", stack.ep_takes_tp);
  flag("even_stages", stack.even_stages);
  flag("stores_scores", stack.stores_scores);
  flag("fp32_parameters", stack.fp32_parameters);
  flag("frees_gradients", stack.frees_gradients);
  flag("zero_all_reduces", stack.zero_all_reduces);
  figure("optimizer_bytes", stack.optimizer_bytes, 0, 100);
  figure("update_bytes", stack.update_bytes, 0, 100);
  figure("bucket_gb", stack.bucket_gb, 0, 100);
  figure("residual_copies", stack.residual_copies, 0, 100);
  figure("rms_norm_copies", stack.rms_norm_copies, 0, 100);
  figure("routed_copies", stack.routed_copies, 0, 100);
  figure("gathered_copies", stack.gathered_copies, 0, 100);
  figure("gate_copies", stack.gate_copies, 0, 100);
  figure("logit_bytes", stack.logit_bytes, 0, 100);
  figure("allocator_slack", stack.allocator_slack, 0, 1);
  figure("reclaimable_slack", stack.reclaimable_slack, 0, 1);
  figure("matmul_efficiency", stack.matmul_efficiency, 0.01, 10);
  figure("attention_efficiency", stack.attention_efficiency, 0.01, 10);
  figure("elementwise_traffic", stack.elementwise_traffic, 0, 100);
  figure("rms_norm_traffic", stack.rms_norm_traffic, 0, 100);
  figure("loss_traffic", stack.loss_traffic, 0, 100);
  figure("update_traffic", stack.update_traffic, 0, 100);
  figure("fp8_efficiency", stack.fp8_efficiency, 0, 1);
  figure("layer_host_ms", stack.layer_host_ms, 0, 1e3);
  figure("collective_host_ms", stack.collective_host_ms, 0, 1e3);
  figure("step_host_ms", stack.step_host_ms, 0, 1e6);
  figure("data_overlap", stack.data_overlap, 0, 1);
  figure("tensor_overlap", stack.tensor_overlap, 0, 1);
  figure("context_overlap", stack.context_overlap, 0, 1);
  figure("expert_overlap", stack.expert_overlap, 0, 1);
  figure("pipeline_overlap", stack.pipeline_overlap, 0, 1);
  figure("low_time", stack.low_time, 0.01, 1);
  figure("high_time", stack.high_time, 1, 100);
  figure("memory_margin", stack.memory_margin, 0, 1);
  fields["sources"] = [&](const Json& sources) { stack.sources = read_assignments(sources); };
  fields["name"] = [&](const Json& name) { stack.name = read_text(name); };
  fields["stack_schema"] = [](const Json& schema) {
    if (schema != kStackSchema)
      throw InputError(
          fmt::format("is {}, and this parorch reads {}", schema.dump(), kStackSchema));
  };
  return fields;
}

/// Lays the profile's fields over `stack`.
Stack read_stack(const Json& json, Stack stack) {
  const FieldReaders fields = fields_of(stack);
  for (const auto& item : json.items()) {
    if (item.key() == "base") continue;
    const auto field = fields.find(item.key());
    if (field == fields.end()) {
      std::vector<std::string> names = {"base"};
      for (const auto& [name, read] : fields) names.push_back(name);
      throw InputError(
          fmt::format("unknown field \"{}\"; {}", item.key(), suggestion(item.key(), names)));
    }
    at_place(item.key(), [&] { field->second(item.value()); });
  }
  return stack;
}

Stack built_in_stack(std::size_t index) {
  const BuiltIn& profile = kBuiltInStacks.at(index);
  return read_stack(Json::parse(profile.text),
                    {.name = profile.name, .export_format = profile.name});
}

Stack read_stack_file(const Json& json, const std::string& name) {
  if (!json.is_object() || !(json.contains("base") || json.contains("strategies"))) {
    throw InputError(
        "is not a stack profile, which has either a base, such as {\"base\": \"megatron\"}, or "
        "its own strategies");
  }
  Stack base;
  if (json.contains("base")) {
    at_place("base",
             [&] { base = built_in_stack(read_choice(json["base"], built_in_stack_names())); });
    base.sources["base"] = fmt::format("{} changes figures of {}", name, base.name);
  }
  base.name = name;
  Stack stack = read_stack(json, base);
  // Its figures would be ignored if it were taken for the engine itself.
  if (stack.is_own()) stack.name += " (from a file)";
  return stack;
}

}  // namespace

std::vector<std::string> built_in_stack_names() {
  std::vector<std::string> names;
  names.reserve(kBuiltInStacks.size());
  for (const BuiltIn& profile : kBuiltInStacks) names.emplace_back(profile.name);
  return names;
}

std::optional<std::string> built_in_stack_name(const std::string& name) {
  std::string word = lower_case(name);
  std::ranges::replace(word, '_', '-');
  const bool known =
      std::ranges::any_of(kBuiltInStacks, [&](const BuiltIn& b) { return word == b.name; });
  return known ? std::optional(word) : std::nullopt;
}

Stack load_stack(const std::string& name_or_path) {
  const std::vector<std::string> names = built_in_stack_names();
  if (const auto name = built_in_stack_name(name_or_path))
    return built_in_stack(read_choice(*name, names));
  if (std::error_code error; !std::filesystem::exists(name_or_path, error)) {
    if (lower_case(name_or_path) == "ddp")
      throw InputError("PyTorch's DDP is a layout of the fsdp stack: --stack fsdp --strategy ddp");
    if (lower_case(name_or_path) == "accelerate")
      throw InputError("name what Accelerate launches: --stack fsdp, also for DDP, or deepspeed");
    throw InputError(fmt::format("stack \"{}\" is neither a built-in profile nor a file; {}",
                                 name_or_path, suggestion(name_or_path, names)));
  }
  const Json json = read_settings_file(name_or_path);
  return at_place(name_or_path, [&] {
    return read_stack_file(json, std::filesystem::path(name_or_path).stem());
  });
}

const Stack& stack_of(const Config& config) {
  static const Stack own = load_stack(kOwnStack);
  return config.stack_profile ? *config.stack_profile : own;
}

std::optional<std::string> stack_problem(const Config& config) {
  const Stack& stack = stack_of(config);
  for (const Feature& feature : kFeatures) {
    if (feature.used(config) && !(stack.*feature.offered))
      return fmt::format("stack {} has no {}; leave it out, or use another stack", stack.name,
                         feature.name);
  }
  const Strategy strategy = config.shards() ? config.strategy : Strategy::zero0;
  if (std::ranges::count(stack.strategies, strategy) == 0) {
    std::vector<std::string> names;
    names.reserve(stack.strategies.size());
    for (const Strategy each : stack.strategies)
      names.emplace_back(kStrategyNames.at(static_cast<std::size_t>(each)));
    return fmt::format("stack {} has no {}; its strategies are {}", stack.name,
                       kStrategyNames.at(static_cast<std::size_t>(strategy)), joined(names));
  }
  if (config.recompute == Recompute::selective && stack.selective == Stack::Selective::unsupported)
    return fmt::format("stack {} has no selective recompute; use full or none", stack.name);
  if (stack.tp_is_sequence_parallel && config.tp > 1 && !config.sequence_parallel)
    return fmt::format("tp in stack {} comes with sequence_parallel; turn that on", stack.name);
  if (stack.ep_takes_tp && config.tp > 1 && config.ep > 1 && !config.sequence_parallel)
    return fmt::format("tp together with ep in stack {} needs sequence_parallel; turn that on",
                       stack.name);
  const int microbatches = config.dp() > 0 ? config.microbatches() : 0;
  if (stack.interleaves_whole_rounds && config.virtual_stages > 1 &&
      microbatches % config.pp != 0) {
    return fmt::format(
        "stack {} interleaves only if pp {} divides the {} microbatches; use virtual_stages 1",
        stack.name, config.pp, microbatches);
  }
  if (stack.fills_pipeline && microbatches > 0 && microbatches < config.pp) {
    return fmt::format(
        "stack {} needs as many microbatches as pp {}, and there are {}; lower micro_batch",
        stack.name, config.pp, microbatches);
  }
  if (config.offload == Offload::zenflow && !stack.is_own())
    return fmt::format("stack {} is not modelled with zenflow; use offload optimizer", stack.name);
  return std::nullopt;
}

}  // namespace parorch
