// A command's flags, for the parser, the help and the shells' completion alike.
#pragma once

#include "orchestrator/cli/command.hpp"

namespace parorch {

std::string first_name(const Option& option);

/// The command's own, and --json.
std::vector<Option> options_of(const Command& command);

/// An option of the command's own takes the place of a key of its name.
std::vector<Key> keys_of(const Command& command);

/// Whether --gpus stands for --ranks. A command that passes other options on leaves it to sbatch.
bool takes_gpus_alias(const Command& command);

/// The topic's keys that it can use. The help of each ends with its default.
std::vector<Option> key_options_of(const Command& command, const TopicKeys& topic);

/// Options and keys, without the positional ones.
std::vector<Option> named_options_of(const Command& command);

/// What may replace the last of `words`, which follow "parorch", one a line. ":files" stands for
/// any path.
std::string completions(const std::vector<Command>& commands, std::vector<std::string> words);

}  // namespace parorch
