// Decimal numbers in text, whatever the locale.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace parorch {

/// Takes a number off the front of `text`, which stays as it is if none is there.
template <class Number>
std::optional<Number> take_number(std::string_view& text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  return number;
}

/// The number that `text` starts with, or else `fallback`.
template <class Number>
Number leading_number(std::string_view text, Number fallback) {
  return take_number<Number>(text).value_or(fallback);
}

/// None unless all of `text` is one number.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  const std::optional<Number> number = take_number<Number>(text);
  return text.empty() ? number : std::nullopt;
}

}  // namespace parorch
