// Starts programs, with no shell in between.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace parorch {

using Variables = std::map<std::string, std::string>;

Variables inherited_environment();

enum class Isolation : std::uint8_t {
  /// Out of the terminal's reach, and outlives its parent so that it can clean up.
  session,
  /// A process group of its own, killed with its parent.
  dependent,
};

struct SpawnRequest {
  std::filesystem::path program;
  std::vector<std::string> arguments;  ///< Without the program.
  Variables env;                       ///< The whole environment.
  int in = -1;
  int out = -1;
  int err = -1;
  Isolation isolation = Isolation::dependent;
};

/// The child gets default signal handling and no descriptor but the three. The caller reaps it.
/// Throws std::system_error.
pid_t spawn(const SpawnRequest& request);

/// Looks a command up as a shell would, in the PATH of `env`. Throws InputError if it is not there
/// or cannot be executed.
std::filesystem::path find_program(const std::string& name, const Variables& env);

}  // namespace parorch
