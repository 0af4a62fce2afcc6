// Tells by their contents what the two arguments are, and reads them.
#pragma once

#include <variant>

#include "orchestrator/compare/profile.hpp"
#include "orchestrator/record/merge.hpp"

namespace parorch::compare {

using Input = std::variant<Profile, Records>;

/// A file, "-", a folder, or the name of a built-in hardware profile. Throws InputError.
Input read_input(const std::string& argument, const Warn& warn);

}  // namespace parorch::compare
