#include "common/config/aliases.hpp"

#include <charconv>
#include <nlohmann/json.hpp>

#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {

bool takes_k_suffix(const std::string& key) {
  return key == "seq" || key == "batch" || key == "global_batch" || key == "micro_batch";
}

Json without_alias(const std::string& key, const Json& value) {
  if (!value.is_string()) return value;
  std::string word = lower_case(plain_text(value));
  std::erase(word, ' ');
  for (const auto& [alias, strategy] : kStrategyAliases) {
    if (key == "strategy" && word == alias) return strategy;
  }
  if (!takes_k_suffix(key) || !word.ends_with('k')) return value;
  std::uint32_t count = 0;
  const char* suffix = &word.back();
  const auto [end, error] = std::from_chars(word.data(), suffix, count);
  return error == std::errc() && end == suffix ? Json(std::uint64_t{count} * 1024) : value;
}

}  // namespace parorch
