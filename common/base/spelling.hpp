// Turns a name that is not known into advice.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace parorch {

std::string lower_case(std::string_view text);

/// "a, b, c".
std::string joined(const std::vector<std::string>& words, std::string_view separator = ", ");

/// The choice that the fewest edits reach, whatever the letter case. There must be one.
std::string nearest_word(std::string_view word, const std::vector<std::string>& choices);

/// "did you mean X?", and the choices themselves where they are few.
std::string suggestion(std::string_view word, const std::vector<std::string>& choices);

}  // namespace parorch
