#include "common/config/command_syntax.hpp"

namespace parorch {
namespace {

/// The length of "{name}" at the start of `text`, or 0.
std::size_t placeholder_length(std::string_view text) {
  constexpr std::string_view kLetters =
      "0123456789-_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  if (text.size() < 3 || text[0] != '{' || kLetters.find(text[1]) < kLetters.find('_')) return 0;
  const std::size_t end = text.find_first_not_of(kLetters, 1);
  return end != std::string_view::npos && end > 1 && text[end] == '}' ? end + 1 : 0;
}

}  // namespace

std::string fill_word(std::string_view word, bool unescape,
                      const std::function<std::string(const std::string&)>& value_of) {
  std::string filled;
  while (!word.empty()) {
    const std::size_t inner = placeholder_length(word.substr(1));
    std::size_t length = placeholder_length(word);
    if (length > 0) {
      filled += value_of(std::string(word.substr(1, length - 2)));
    } else if (inner > 0 && word[0] == '{' && word.substr(inner + 1).starts_with('}')) {
      length = inner + 2;
      filled += unescape ? word.substr(1, inner) : word.substr(0, length);
    } else {
      length = word[0] == '$' ? 1 + inner : 1;
      filled += word.substr(0, length);
    }
    word.remove_prefix(length);
  }
  return filled;
}

std::optional<Conditional> as_conditional(const std::string& word) {
  const std::size_t mark = word.find('?');
  if (mark == std::string::npos || !word.ends_with('}') ||
      placeholder_length(word.substr(0, mark) + "}") != mark + 1) {
    return std::nullopt;
  }
  return Conditional{word.substr(1, mark - 1), word.substr(mark + 1, word.size() - mark - 2)};
}

}  // namespace parorch
