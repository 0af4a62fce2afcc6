#include "common/base/values.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/parse_number.hpp"
#include "common/base/spelling.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

[[noreturn]] void refuse(const Json& value, const std::string& wanted) {
  throw InputError(fmt::format("must be {}, not {}", wanted,
                               value.dump(-1, ' ', false, Json::error_handler_t::replace)));
}

/// A value's text without the spaces that a hand leaves around it.
std::string trimmed_text(const Json& value) {
  std::string text = plain_text(value);
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t\r\n"));
}

/// "ZeRO-3" is "zero3".
std::string bare_word(std::string_view text) {
  std::string word = lower_case(text);
  std::erase_if(word, [](char letter) { return letter == '-' || letter == '_' || letter == ' '; });
  return word;
}

template <class Number>
bool take_signed_number(std::string_view& text, Number& number) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const std::optional<Number> taken = take_number<Number>(text);
  number = taken.value_or(number);
  return taken.has_value();
}

std::string read_word(const Json& value) {
  if (value.is_structured() || value.is_null()) refuse(value, "text or a number");
  std::string word = plain_text(value);
  if (word.find('\0') != std::string::npos) refuse(value, "text without a NUL character");
  return word;
}

}  // namespace

std::string plain_text(const Json& value) {
  // Setting up the serializer takes far longer than writing a count.
  if (value.type() == Json::value_t::number_integer)
    return std::to_string(value.get<std::int64_t>());
  return value.is_string() ? value.get<std::string>()
                           : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::uint64_t read_integer(const Json& value, std::uint64_t least, std::uint64_t most) {
  std::uint64_t number = 0;
  bool whole = value.is_number_unsigned() || (value.is_number_integer() && value >= 0);
  if (whole) {
    number = value;
  } else {
    const std::string text = trimmed_text(value);
    std::string_view rest = text;
    // Not "1.000", which is a thousand in half the world.
    whole = take_signed_number(rest, number) && (rest.empty() || rest == ".0" || rest == ".00");
  }
  if (!whole || number < least || number > most)
    refuse(value, fmt::format("a whole number from {} to {}", least, most));
  return number;
}

double read_number(const Json& value, double least) {
  if (value.is_number() && value.get<double>() > least && std::isfinite(value.get<double>()))
    return value;
  const std::string text = trimmed_text(value);
  std::string_view rest = text;
  double number = 0;
  if (!take_signed_number(rest, number) || !rest.empty() || std::isnan(number) ||
      std::isinf(number) || number < least) {
    refuse(value, fmt::format("a number, {} or more", least));
  }
  return number == 0 ? 0 : number;
}

bool read_boolean(const Json& value) {
  const std::string text = lower_case(trimmed_text(value));
  if (text == "true" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "no" || text == "off" || text == "0") return false;
  refuse(value, "true or false");
}

std::string read_text(const Json& value) {
  if (!value.is_string() || value.get_ref<const std::string&>().empty()) refuse(value, "text");
  return read_word(value);
}

std::size_t read_choice(const Json& value, const std::vector<std::string>& choices) {
  const std::string text = trimmed_text(value);
  const auto place_of = [&](std::string_view word) {
    return static_cast<std::size_t>(std::ranges::find(choices, word, bare_word) - choices.begin());
  };
  const std::string word = bare_word(text);
  if (const std::size_t place = place_of(word); place < choices.size()) return place;
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kSynonyms = {
      {{"bfloat16", "bf16"},
       {"float32", "fp32"},
       {"gpu", "cuda"},
       {"false", "none"},
       {"off", "none"},
       {"no", "none"},
       {"true", "full"}}};
  for (const auto& [synonym, meaning] : kSynonyms) {
    if (word == synonym && place_of(meaning) < choices.size()) return place_of(meaning);
  }
  throw InputError(fmt::format("cannot be \"{}\"; {}", text, suggestion(text, choices)));
}

std::int64_t read_bytes(const Json& value) {
  const std::string text = lower_case(trimmed_text(value));
  std::string_view unit = text;
  double bytes = 0;
  const bool has_number = take_signed_number(unit, bytes);
  if (unit.starts_with(' ')) unit.remove_prefix(1);
  const std::size_t power = unit.empty() ? std::string::npos : std::string("kmgt").find(unit[0]);
  if (power != std::string::npos) {
    unit.remove_prefix(1);
    const bool binary = unit.starts_with('i');
    if (binary) unit.remove_prefix(1);
    bytes *= std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power + 1));
  }
  // A bare 45 surely means gigabytes, but guessing would be worse than asking.
  const bool plausible = bytes >= 1e3 && bytes < 1e18;
  if (!has_number || (!unit.empty() && unit != "b") || !plausible) {
    refuse(value, "a size with its unit, such as 45GB");
  }
  return std::llround(bytes);
}

std::map<std::string, std::string> read_assignments(const Json& value) {
  constexpr std::size_t kMostNames = 1000;
  if (value.size() > kMostNames)
    throw InputError(fmt::format("has {} names, and the most is {}", value.size(), kMostNames));
  std::map<std::string, std::string> pairs;
  if (value.is_object()) {
    for (const auto& item : value.items()) pairs[item.key()] = read_word(item.value());
  } else {
    for (const Json& item : value.is_array() ? value : Json::array({value})) {
      const std::string text = read_word(item);
      const std::size_t equals = text.find('=');
      if (equals == std::string::npos) refuse(item, "NAME=VALUE");
      pairs[text.substr(0, equals)] = text.substr(equals + 1);
    }
  }
  for (const auto& pair : pairs) {
    if (pair.first.empty() || pair.first.find_first_of({'=', '\0'}) != std::string::npos) {
      refuse(pair.first, "named, without \"=\"");
    }
  }
  return pairs;
}

std::vector<std::string> read_words(const Json& value) {
  Json list = value;
  if (value.is_string()) {
    const std::string text = read_text(value);
    if (text.starts_with('[')) {
      list = parse_json(text, "is a list that");
    } else if (text.find(' ') == std::string::npos) {
      list = Json::array({text});
    }
  }
  if (!list.is_array()) {
    refuse(value, R"(a list of words such as ["python", "train.py"], since no shell splits it)");
  }
  std::vector<std::string> words;
  for (const Json& word : list) words.push_back(read_word(word));
  return words;
}

}  // namespace parorch
