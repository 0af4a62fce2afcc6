// Turns Commands and the table of keys into CLI11's parser.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/aliases.hpp"
#include "orchestrator/cli/flags.hpp"
#include "orchestrator/cli/help.hpp"

namespace parorch {
namespace {

using Words = std::vector<std::string>;

CLI::Option* add_option(CLI::App& app, const Option& option) {
  const bool positional = !option.name.starts_with('-');
  if (!positional && option.placeholder.empty()) return app.add_flag(option.name);
  CLI::Option* added = app.add_option(option.name, CLI::callback_t());
  if (positional && option.placeholder.ends_with("..."))
    return added->required(option.placeholder == "...")->expected(1, -1)->allow_extra_args();
  if (positional) return added->required(option.placeholder != "?");
  return added->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

/// Gives each spelling of a key's flag, aliases included, the one that the parser knows.
void respell_keys(const Command& command, Words& words) {
  for (std::string& word : words) {
    if (word == "--") return;
    if (!word.starts_with("--")) continue;
    const std::size_t end = std::min(word.find('='), word.size());
    const std::string name = word.substr(2, end - 2);
    if (lower_case(name) == kGpusAlias && !takes_gpus_alias(command)) continue;
    if (const Key* key = find_key(name)) word.replace(0, end, flag_of(key->name));
  }
}

/// The parser would take the next option for the value.
void require_values(const std::vector<Option>& options, const Words& words) {
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    if (word + 1 != words.end() && !word[1].starts_with("--")) continue;
    for (const Option& option : options) {
      if (option.placeholder.empty() || !option.name.starts_with('-') ||
          std::ranges::count(split(option.name, ','), *word) == 0)
        continue;
      throw InputError(fmt::format("{0} needs a value: {0} {1}", *word, option.placeholder));
    }
  }
}

Words flags_taken_by(const Command& command) {
  Words flags;
  for (const Option& option : named_options_of(command)) flags.push_back(first_name(option));
  return flags;
}

std::string advice_on(const std::string& flag, const Command& command,
                      const std::vector<Command>& commands) {
  const Words flags = flags_taken_by(command);
  if (const Key* key = flag.starts_with("--no-") ? find_key(flag.substr(5)) : nullptr;
      command.takes_keys && key != nullptr && key->codec.placeholder.empty()) {
    return fmt::format("did you mean {}=false?", flag_of(key->name));
  }
  Words owners;
  for (const Command& other : commands) {
    if (std::ranges::count(flags_taken_by(other), flag) > 0) owners.push_back(other.name);
  }
  return owners.empty() ? suggestion(flag, flags) : "it belongs to " + joined(owners);
}

[[noreturn]] void refuse_word(const std::string& word, const Command& command,
                              const std::vector<Command>& commands) {
  if (!word.starts_with('-')) {
    const char* advice = command.rest == Rest::after_dashes  ? "put -- before the program"
                         : word == "true" || word == "false" ? "a switch is set as --NAME=false"
                                                             : "see --help";
    throw InputError(fmt::format("{} does not expect \"{}\"; {}", command.name, word, advice));
  }
  const std::string flag = word.substr(0, word.find('='));
  throw InputError(fmt::format("{} has no option {}; {}", command.name, flag,
                               advice_on(flag, command, commands)));
}

bool takes(const Key& key, const std::string& value) {
  try {
    normalize_keys({{key.name, value}});
  } catch (const InputError&) {
    return false;
  }
  return true;
}

void collect(const Command& command, const std::vector<Option>& passed_on, const CLI::App& app,
             Arguments& arguments) {
  for (const Option& option : options_of(command)) {
    const std::string name = first_name(option);
    const Words& values = app.get_option(name)->results();
    if (values.empty()) continue;
    const bool is_switch = name.starts_with('-') && option.placeholder.empty();
    if (!is_switch || at_place(name, [&] { return read_boolean(values.back()); }))
      arguments.given[name] = values;
    if (values.back().empty()) throw InputError(name + " is empty");
  }
  for (const Key& key : keys_of(command)) {
    const std::string flag = flag_of(key.name);
    const Words& values = app.get_option(flag)->results();
    if (values.empty()) continue;
    if (std::ranges::count(passed_on, flag, first_name) > 0 && !takes(key, values.back())) {
      arguments.rest.insert(arguments.rest.begin(), flag + "=" + values.back());
    } else if (command.lists_ranks && key.name == "ranks" && !takes(key, values.back())) {
      arguments.given[flag] = values;
    } else {
      arguments.keys[key.name] = key.codec.merges ? Json(values) : Json(values.back());
    }
  }
  arguments.keys = normalize_keys(arguments.keys);
}

int run(const Command& command, const std::vector<Command>& commands, Words words) {
  Arguments arguments;
  if (const auto dashes = std::ranges::find(words, "--");
      command.rest != Rest::nothing && dashes != words.end()) {
    arguments.rest.assign(dashes + (command.rest == Rest::unknown ? 0 : 1), words.end());
    words.erase(dashes, words.end());
  }
  const auto options_end = std::ranges::find(words, "--");
  if (std::find(words.begin(), options_end, "--help") != options_end) {
    print(help_of(command));
    return 0;
  }
  const std::vector<Option> passed_on =
      command.passes_on != nullptr ? command.passes_on(words) : std::vector<Option>();
  CLI::App app;  // Its help is not used.
  app.allow_extras();
  std::vector<Option> options = options_of(command);
  for (const Key& key : keys_of(command))
    options.push_back({flag_of(key.name), key.codec.placeholder});
  for (const Option& option : options) add_option(app, option);
  if (command.takes_keys) respell_keys(command, words);
  require_values(options, words);
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    print(help_of(command));
    return 0;
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}; see parorch {} --help", error.what(), command.name));
  }
  const Words unknown = app.remaining();
  if (!unknown.empty() && command.rest != Rest::unknown)
    refuse_word(unknown.front(), command, commands);
  arguments.rest.insert(arguments.rest.begin(), unknown.begin(), unknown.end());
  collect(command, passed_on, app, arguments);
  Session session;
  return command.run(session, arguments);
}

}  // namespace

int dispatch(const std::vector<Command>& commands, Words words) {
  if (words.empty()) throw InputError("name a command.\n\n" + overview(commands));
  const std::string name = words.front();
  words.erase(words.begin());
  if (name == "--help" || name == "-h" || name == "help") {
    if (!words.empty()) return dispatch(commands, {words.front(), "--help"});
    print(overview(commands));
    return 0;
  }
  if (name == "--version" || name == "-V" || name == "version") {
    print(version_text());
    return 0;
  }
  if (name == "--complete") {
    print(completions(commands, words));
    return 0;
  }
  Words names;
  for (const Command& command : commands) {
    if (command.name == name) return run(command, commands, std::move(words));
    names.push_back(command.name);
  }
  if (name.starts_with('-'))
    throw InputError("the command comes before its options.\n\n" + overview(commands));
  throw InputError(fmt::format("unknown command \"{}\"; {}", name, suggestion(name, names)));
}

}  // namespace parorch
