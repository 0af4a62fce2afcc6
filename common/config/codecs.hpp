// How each kind of value goes between JSON, or a flag's text, and its member of Config.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/cpus.hpp"
#include "common/base/error.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/keys.hpp"

namespace parorch::codec {

inline constexpr int kMostRanks = 1 << 15;  // So that tp × pp is an int.
inline constexpr int kMostCount = 1'000'000'000;
inline constexpr int kMostLength = 1 << 24;

template <class Value, class Reader>
Codec member(Value Config::*field, std::string placeholder,
             Reader reader) {  // NOLINT(performance-unnecessary-value-param)
  return {
      std::move(placeholder),
      [=](const Json& value, Config& config) { config.*field = static_cast<Value>(reader(value)); },
      [=](const Config& config) { return Json(config.*field); }};
}

template <class Value>
Codec integer(Value Config::*field, std::uint64_t least, std::uint64_t most) {
  Codec codec =
      member(field, "N", [=](const Json& value) { return read_integer(value, least, most); });
  codec.least = static_cast<double>(least);
  codec.most = static_cast<double>(most);
  return codec;
}

/// A count that is null in JSON, and "all" as a flag, while it is not set.
inline Codec count_or_all(std::optional<int> Config::*field, std::uint64_t least,
                          std::uint64_t most) {
  const auto read = [=](const Json& value, Config& config) {
    (config.*field).reset();
    if (lower_case(plain_text(value)) != "all")
      config.*field = static_cast<int>(read_integer(value, least, most));
  };
  const auto write = [=](const Config& config) {
    const std::optional<int>& count = config.*field;
    return count ? Json(*count) : Json();
  };
  return {kCountOrAll, read, write, false, static_cast<double>(least), static_cast<double>(most)};
}

inline Codec number(double Config::*field, double least = 0) {
  Codec codec = member(field, "X", [=](const Json& value) { return read_number(value, least); });
  codec.least = least;
  return codec;
}

inline Codec fraction(double Config::*field) {
  Codec codec = member(field, "X", [](const Json& value) {
    const double part = read_number(value, 0);
    if (part > 1) throw InputError("must be from 0 to 1, not " + plain_text(value));
    return part;
  });
  codec.most = 1;
  return codec;
}

inline Codec boolean(bool Config::*field) { return member(field, "", read_boolean); }

inline Codec seconds(double Config::*field) {
  return member(field, "SECONDS", [](const Json& value) {
    constexpr double kLongest = 1e9;  // A timer's nanoseconds still fit 64 bits.
    return value == "off" || value == "none" ? 0 : std::min(read_number(value, 0), kLongest);
  });
}

template <class Enum>
Codec choice(Enum Config::*field, const std::vector<std::string>& names) {
  Codec codec = member(field, joined(names, "|"),
                       [=](const Json& value) { return read_choice(value, names); });
  codec.write = [=](const Config& config) {
    return Json(names.at(static_cast<std::size_t>(config.*field)));
  };
  return codec;
}

/// A value that is null in JSON, and "none" as a flag, while it is not set.
template <class Value, class Reader>
Codec optional(Value Config::*field, std::string placeholder, Reader reader) {
  Codec codec = member(field, std::move(placeholder), [=](const Json& value) {
    return value == "none" ? Value() : reader(value);
  });
  codec.write = [=](const Config& config) {
    return config.*field == Value() ? Json() : Json(config.*field);
  };
  return codec;
}

inline Codec assignments(std::map<std::string, std::string> Config::*field) {
  Codec codec = member(field, "NAME=VALUE", read_assignments);
  codec.merges = true;
  return codec;
}

inline Codec dtype() {
  const std::vector<std::string> names = {"fp32", "bf16", "fp8"};
  const auto read = [=](const Json& value, Config& config) {
    const std::string& name = names.at(read_choice(value, names));
    config.dtype = name == "fp32" ? DType::fp32 : DType::bf16;
    config.fp8 = name == "fp8";
  };
  const auto write = [](const Config& config) -> Json {
    return config.fp8 ? "fp8" : config.dtype == DType::fp32 ? "fp32" : "bf16";
  };
  return {joined(names, "|"), read, write};
}

inline Codec token_type() {
  const std::vector<std::string> names = {"uint16", "uint32", "int32", "int64"};
  const auto read = [=](const Json& value, Config& config) {
    config.token_type = static_cast<TokenType>(read_choice(value, names));
  };
  const auto write = [=](const Config& config) -> Json {
    return names.at(static_cast<std::size_t>(config.token_type.value_or(TokenType::uint16)));
  };
  return {joined(names, "|"), read, write};
}

inline Codec fault() {
  const std::vector<std::string> kinds = {"oom", "segv", "kill", "hang", "comm", "nan"};
  const auto read = [=](const Json& value, Config& config) {
    config.fault.reset();
    const std::string text = plain_text(value);
    if (text == "none") return;
    const std::size_t at = text.find('@');
    const std::size_t colon = text.find(':', at);
    if (colon == std::string::npos) {
      throw InputError("must be KIND@RANK:STEP, such as segv@1:3, not \"" + text + "\"");
    }
    config.fault = {
        static_cast<FaultKind>(read_choice(text.substr(0, at), kinds)),
        static_cast<int>(read_integer(text.substr(at + 1, colon - at - 1), 0, kMostRanks)),
        static_cast<int>(read_integer(text.substr(colon + 1), 0, kMostCount))};
  };
  const auto write = [=](const Config& config) -> Json {
    if (!config.fault) return nullptr;
    return kinds.at(static_cast<std::size_t>(config.fault->kind)) + "@" +
           std::to_string(config.fault->rank) + ":" + std::to_string(config.fault->step);
  };
  return {"KIND@RANK:STEP", read, write};
}

inline std::string read_cpus(const Json& value) {
  std::string text = plain_text(value);
  if (value.is_array())
    std::erase_if(text, [](char c) { return c == '[' || c == ']' || c == '"'; });
  if (const auto cpus = parse_cpus(text)) return format_cpus(*cpus);
  throw InputError("must be a list such as 0-53,54-107 that names no CPU twice, not \"" +
                   plain_text(value) + "\"");
}

/// A list, or names between commas. They are sorted, so that their order changes no id.
inline std::vector<std::string> read_targets(const Json& value) {
  std::set<std::string> names;
  const bool is_list = !value.is_string() || plain_text(value).starts_with('[');
  for (std::string word : is_list ? read_words(value) : std::vector{plain_text(value)}) {
    std::ranges::replace(word, ' ', ',');
    for (const std::string& name : split(word, ',')) names.insert(name);
  }
  if (names.empty()) throw InputError("must name a module, such as q_proj, or be all-linear");
  if (names == std::set<std::string>{"all-linear"}) return {};
  return {names.begin(), names.end()};
}

}  // namespace parorch::codec
