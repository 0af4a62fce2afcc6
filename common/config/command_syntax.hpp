// The placeholders in the words of a command. {{name}} stands for the text {name}. Any other brace,
// the shell's ${name} included, is plain text.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace parorch {

/// Replaces each {name} with its value, and with `unescape` each {{name}} with {name}.
std::string fill_word(std::string_view word, bool unescape,
                      const std::function<std::string(const std::string&)>& value_of);

/// A word "{name?text}".
struct Conditional {
  std::string name;
  std::string text;
};

std::optional<Conditional> as_conditional(const std::string& word);

}  // namespace parorch
