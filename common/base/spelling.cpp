#include "common/base/spelling.hpp"

#include <algorithm>
#include <numeric>

#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr std::size_t kLongest = 100;  // Longer text is no slip, and slow to match.

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

bool is_slip_for(std::string_view word, std::string_view choice) {
  const auto bare = [](std::string_view text) {
    return lower_case(text.substr(std::min(text.size(), text.find_first_not_of('-')), kLongest));
  };
  const std::string typed = bare(word);
  const std::string known = bare(choice);
  const auto shared = std::ranges::mismatch(typed, known).in1 - typed.begin();
  return shared >= 3 || edit_distance(typed, known) <= (typed.size() + 2) / 3;
}

}  // namespace

std::string nearest_word(std::string_view word, const std::vector<std::string>& choices) {
  const std::string typed = lower_case(word.substr(0, kLongest));
  return *std::ranges::min_element(choices, {}, [&](const std::string& choice) {
    // People cut names short ("seq_parallel") or add to them ("micro_batch_size").
    const std::string known = lower_case(choice);
    const auto shared = std::ranges::mismatch(typed, known).in1 - typed.begin();
    return 2 * static_cast<std::ptrdiff_t>(edit_distance(typed, known)) - shared;
  });
}

std::string suggestion(std::string_view word, const std::vector<std::string>& choices) {
  constexpr std::size_t kFew = 12;
  const std::string nearest = nearest_word(word, choices);
  const bool few = choices.size() <= kFew;
  if (!is_slip_for(word, nearest))
    return few ? "the choices are " + joined(choices) : "no known name is like it.";
  return "did you mean " + nearest + "?" + (few ? " The choices are " + joined(choices) : "");
}

}  // namespace parorch
