// Fills {name} in the words of a command. A word {name?text} is that text where the value is true,
// and else is left out, as is a word that comes out empty and is no flag's value.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/config/resolve.hpp"

namespace parorch {

/// Fills one name, and leaves the rest for later.
std::string fill_placeholder(const std::string& word, const std::string& name,
                             const std::string& value);

/// The config's command with its keys, `params` and the model's shape filled in. Throws InputError
/// for a name that is none of those.
std::vector<std::string> filled_command(const Resolved& run);

}  // namespace parorch
