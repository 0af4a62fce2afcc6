// Text as words: for shells, flags and lists.
#pragma once

#include <string>
#include <vector>

namespace parorch {

/// The parts of `text` between separators, without the empty ones.
std::vector<std::string> split(const std::string& text, char separator);

/// Quoted where a shell would not take it as it is.
std::string shell_word(const std::string& word);

/// "--micro-batch" for micro_batch.
std::string flag_of(std::string key_name);

}  // namespace parorch
