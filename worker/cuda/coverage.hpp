// Whether a build has code for a GPU. It needs no CUDA, so that it can be tested anywhere.
#pragma once

#include <sstream>
#include <string>

namespace parorch::cuda {

/// `architectures` is CMake's list, such as "80-real 90", and `capability` is 86 for 8.6. Machine
/// code runs on later GPUs of its generation, and PTX on any later one. A list that names no
/// number, such as "native", is given the benefit of the doubt.
inline bool covers(const std::string& architectures, int capability) {
  std::istringstream words(architectures);
  bool known = false;
  for (std::string word; words >> word;) {
    if (word.front() < '1' || word.front() > '9') continue;
    known = true;
    std::size_t digits = 0;
    const int built = std::stoi(word, &digits);
    const bool specific = word[digits] == 'a';
    const bool stays_in_generation = word[digits] == 'f' || word.ends_with("-real");
    if (specific ? capability == built
                 : capability >= built && (!stays_in_generation || capability / 10 == built / 10))
      return true;
  }
  return !known;
}

}  // namespace parorch::cuda
