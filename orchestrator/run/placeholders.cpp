#include "orchestrator/run/placeholders.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/aliases.hpp"
#include "common/config/command_syntax.hpp"
#include "orchestrator/group/group.hpp"

namespace parorch {
namespace {

bool is_true(const std::string& value) {
  constexpr std::array kFalse = {"", "false", "none", "null", "no", "off", "0", "0.0"};
  return std::ranges::count(kFalse, lower_case(value)) == 0;
}

std::map<std::string, std::string> placeholder_values(const Resolved& run) {
  std::map<std::string, std::string> values = {
      {"id", run.id},
      {"label", strategy_label(run.config)},
      {"dp", std::to_string(run.config.dp())},
      {"microbatches", std::to_string(run.config.microbatches())}};
  for (const char* name : kLaunchPlaceholders) values[name] = launch_placeholder(name);
  for (const Json& object :
       {Json(run.config), run.model_problem.empty() ? Json(run.model) : Json::object()}) {
    for (const auto& item : object.items()) {
      if (!item.value().is_structured())
        values[item.key()] = item.value().is_null() ? "none" : plain_text(item.value());
    }
  }
  values["lora_targets"] =
      run.config.lora_targets.empty() ? "all-linear" : joined(run.config.lora_targets, ",");
  for (const auto& [name, value] : run.config.params) {
    if (const Key* key = find_key(name); key != nullptr && lower_case(name) != kGpusAlias &&
                                         std::ranges::count(kKeysNewerThanParams, key->name) == 0) {
      throw InputError(
          fmt::format("params has \"{}\", which is a config key; set the key itself", name));
    }
    values[name] = value;
  }
  return values;
}

}  // namespace

std::string fill_placeholder(const std::string& word, const std::string& name,
                             const std::string& value) {
  return fill_word(word, false, [&](const std::string& found) {
    return found == name ? value : "{" + found + "}";
  });
}

std::vector<std::string> filled_command(const Resolved& run) {
  const auto values = placeholder_values(run);
  const auto value_of = [&](const std::string& name) {
    if (const auto found = values.find(run.placeholder_key(name)); found != values.end())
      return found->second;
    if (!run.model_problem.empty() && Json(ModelSpec()).contains(name)) {
      throw InputError(fmt::format("the command has {{{}}}, which needs the model's shape: {}",
                                   name, run.model_problem));
    }
    std::vector<std::string> names;
    names.reserve(values.size());
    for (const auto& value : values) names.push_back(value.first);
    throw InputError(fmt::format(
        "the command has {{{0}}}, which is neither a config key nor in params; {1} For the "
        "text itself, write {{{{{0}}}}}",
        name, suggestion(name, names)));
  };
  std::vector<std::string> words;
  words.reserve(run.config.command.size());
  for (const std::string& word : run.config.command) {
    const auto conditional = as_conditional(word);
    if (conditional && !is_true(value_of(conditional->name))) continue;
    std::string filled = fill_word(conditional ? conditional->text : word, true, value_of);
    const bool is_value = !words.empty() && words.back().starts_with('-') &&
                          words.back().find('=') == std::string::npos;
    if (!filled.empty() || word.empty() || is_value) words.push_back(std::move(filled));
  }
  if (words.empty()) throw InputError("the command is empty once its placeholders are filled");
  return words;
}

}  // namespace parorch
