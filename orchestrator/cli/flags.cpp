#include "orchestrator/cli/flags.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/analysis/hardware.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/aliases.hpp"
#include "common/model/load.hpp"
#include "orchestrator/sweep/shipped.hpp"

namespace parorch {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kFiles = ":files";

Words and_files(Words words) {
  words.emplace_back(kFiles);
  return words;
}

Words values_of(const Option& option) {
  if (option.name == "--model") return and_files(preset_names());
  if (option.name == "--hardware") return and_files(built_in_hardware_names());
  if (option.name == "--strategy") {
    Words names = split(option.placeholder, '|');
    for (const auto& [alias, strategy] : kStrategyAliases) names.emplace_back(alias);
    return names;
  }
  if (option.placeholder.find('|') != std::string::npos) return split(option.placeholder, '|');
  return {kFiles};
}

Words candidates(const std::vector<Command>& commands, const Words& before, bool is_flag) {
  Words all;
  if (before.empty()) {
    all = {"--help", "--version"};
    for (const Command& command : commands) all.push_back(command.name);
    return all;
  }
  const auto command = std::ranges::find(commands, before.front(), &Command::name);
  if (command == commands.end() || std::ranges::count(before, "--") > 0) return {kFiles};
  for (const Option& option : named_options_of(*command)) {
    if (first_name(option) == before.back() && !option.placeholder.empty())
      return values_of(option);
    all.push_back(first_name(option));
  }
  if (is_flag) return all;
  const bool takes_sweep = command->name == "sweep" || command->name == "submit";
  return and_files(takes_sweep && before.size() == 1 ? shipped_sweep_names() : Words());
}

}  // namespace

std::string first_name(const Option& option) {
  return option.name.substr(0, option.name.find(','));
}

std::vector<Option> options_of(const Command& command) {
  std::vector<Option> options = command.options;
  options.push_back(
      {"--json", "", "Print one JSON document, and nothing else, on standard output"});
  return options;
}

std::vector<Key> keys_of(const Command& command) {
  std::vector<Key> keys = command.takes_keys ? config_keys() : std::vector<Key>();
  std::erase_if(keys, [&](const Key& key) {
    return std::ranges::count(command.options, flag_of(key.name), first_name) > 0;
  });
  return keys;
}

bool takes_gpus_alias(const Command& command) { return command.rest != Rest::unknown; }

std::vector<Option> key_options_of(const Command& command, const TopicKeys& topic) {
  const KeyHelp& help = command.key_help;
  if (std::ranges::count(help.without_topics, topic.topic) > 0) return {};
  const std::vector<Key> keys = keys_of(command);
  std::vector<Option> options;
  for (const std::string& name : topic.keys) {
    const auto key = std::ranges::find(keys, name, &Key::name);
    if (key == keys.end() || (!help.only.empty() && std::ranges::count(help.only, name) == 0) ||
        std::ranges::count(help.without, name) > 0)
      continue;
    const Json usual = key->codec.write(Config());
    const std::string usual_text = help.defaults.contains(name) ? help.defaults.at(name)
                                   : !key->default_help.empty() ? key->default_help
                                   : usual.empty()              ? "none"
                                                                : plain_text(usual);
    options.push_back(
        {flag_of(name), key->codec.placeholder, fmt::format("{} [{}]", key->help, usual_text)});
    if (name == "ranks" && takes_gpus_alias(command))
      options.push_back({flag_of(kGpusAlias), key->codec.placeholder, "The same as --ranks"});
  }
  return options;
}

std::vector<Option> named_options_of(const Command& command) {
  std::vector<Option> flags = options_of(command);
  std::erase_if(flags, [](const Option& option) { return !option.name.starts_with('-'); });
  for (const TopicKeys& topic : key_topics())
    std::ranges::move(key_options_of(command, topic), std::back_inserter(flags));
  return flags;
}

std::string completions(const std::vector<Command>& commands, Words words) {
  std::string typed;
  if (!words.empty()) {
    typed = words.back() == "=" ? "" : words.back();
    words.pop_back();
  }
  // Of --flag=value, bash makes three words and the other shells one.
  std::erase(words, "=");
  const std::string flag = typed.starts_with("--") ? typed.substr(0, typed.find('=') + 1) : "";
  if (!flag.empty()) words.push_back(flag.substr(0, flag.size() - 1));
  std::string lines;
  for (const std::string& candidate : candidates(commands, words, typed.starts_with('-'))) {
    const std::string word = candidate == kFiles ? candidate : flag + candidate;
    if (word == kFiles || word.starts_with(typed)) lines += word + '\n';
  }
  return lines;
}

}  // namespace parorch
