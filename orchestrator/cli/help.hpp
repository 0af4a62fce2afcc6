// What parorch says of itself, in lines of at most 100 columns.
#pragma once

#include "orchestrator/cli/command.hpp"

namespace parorch {

std::string overview(const std::vector<Command>& commands);

std::string help_of(const Command& command);

/// This build, each back end with its libraries or the reason why it cannot run, and parorch's own
/// libraries. It starts the workers to ask them.
std::string version_text();

}  // namespace parorch
