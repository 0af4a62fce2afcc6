#include "orchestrator/record/secrets.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

bool names_a_secret(std::string name) {
  constexpr std::array<std::string_view, 7> kWords = {"key", "pass",        "pat",       "auth",
                                                      "pw",  "credentials", "credential"};
  // As in PGPASSWORD, but not in TOKENIZERS_PARALLELISM or MAX_TOKENS.
  constexpr std::array<std::string_view, 7> kEndings = {
      "token", "secret", "password", "passwd", "passphrase", "apikey", "accesskey"};
  std::ranges::replace_if(
      name, [](char letter) { return letter == '-' || letter == '.'; }, '_');
  return std::ranges::any_of(split(lower_case(name), '_'), [&](const std::string& word) {
    return std::ranges::count(kWords, word) > 0 ||
           std::ranges::any_of(kEndings, [&](auto ending) { return word.ends_with(ending); });
  });
}

/// As in https://user:password@host/.
bool has_login(std::string_view value) {
  const std::size_t scheme = value.find("://");
  if (scheme == value.npos) return false;
  const std::size_t end = value.find_first_of("@/", scheme + 3);
  return end != value.npos && value[end] == '@';
}

}  // namespace

std::string shown_value(const std::string& name, const std::string& value) {
  return names_a_secret(name) || has_login(value) ? "HIDDEN" : value;
}

Json shown_env(Json env) {
  if (!env.is_object()) return env;
  for (const auto& item : env.items()) {
    const std::string value = plain_text(item.value());
    if (const std::string shown = shown_value(item.key(), value); shown != value)
      item.value() = shown;
  }
  return env;
}

Json without_secrets(Json keys) {
  if (const auto env = keys.find("env"); env != keys.end()) *env = shown_env(std::move(*env));
  return keys;
}

std::string shown_name(const std::string& name) {
  std::vector<std::string> words;
  bool in_secret = false;  // A value may have spaces.
  for (const std::string& word : split(name, ' ')) {
    const std::size_t equals = word.find('=');
    if (equals == word.npos) {
      if (!in_secret) words.push_back(word);
      continue;
    }
    const std::string value = word.substr(equals + 1);
    const std::string shown = shown_value(word.substr(0, equals), value);
    in_secret = shown != value;
    words.push_back(word.substr(0, equals + 1) + shown);
  }
  return joined(words, " ");
}

}  // namespace parorch
