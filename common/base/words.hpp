// Text as words: for shells, flags and lists.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace parorch {

/// The parts of `text` between separators, without the empty ones.
std::vector<std::string> split(const std::string& text, char separator);

std::string lower_case(std::string_view text);

/// "a, b, c".
std::string joined(const std::vector<std::string>& words, std::string_view separator = ", ");

/// "1 node", "2 nodes".
std::string counted(std::size_t count, const std::string& noun);

/// Quoted where a shell would not take it as it is.
std::string shell_word(const std::string& word);

/// "--micro-batch" for micro_batch.
std::string flag_of(std::string key_name);

}  // namespace parorch
