// The files that a command's words name, such as its script and its config, so that a record is not
// taken for the result of a script that has been edited since.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

/// A record's `command_files`: each one's path as written, and a hash of it. Null for no command.
Json command_files(const std::vector<std::string>& command);

/// Takes out those that the run has changed, which are its output. A script, YAML or TOML never is.
void forget_outputs(Json& files);

/// The first that is no longer as it was.
std::optional<std::string> changed_file(const Json& files);

}  // namespace parorch
