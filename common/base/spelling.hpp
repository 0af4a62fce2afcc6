// Turns a name that is not known into advice.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace parorch {

/// The choice that the fewest edits reach, whatever the letter case. There must be one.
std::string nearest_word(std::string_view word, const std::vector<std::string>& choices);

/// "did you mean X?" if one is near, and the choices themselves where they are few.
std::string suggestion(std::string_view word, const std::vector<std::string>& choices);

}  // namespace parorch
