#include "common/hub/cache.hpp"

#include <fmt/format.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/terminal.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

bool is_word_character(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

bool is_id_part(std::string_view part) {
  constexpr std::size_t kLongest = 96;
  return !part.empty() && part.size() <= kLongest && is_word_character(part.front()) &&
         is_word_character(part.back()) && std::ranges::all_of(part, [](char letter) {
           return is_word_character(letter) || letter == '-' || letter == '.';
         });
}

bool has_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::string home_folder() {
  if (const auto home = first_variable({"HOME"})) return *home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

/// With ~, $NAME and ${NAME} replaced, as huggingface_hub does for values that no shell has seen.
fs::path expanded(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, home_folder());
  for (std::size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const bool braced = path[at + 1] == '{';
    const std::size_t first = at + (braced ? 2 : 1);
    std::size_t end = first;
    while (is_word_character(path[end])) ++end;
    const auto value = first_variable({path.substr(first, end - first).c_str()});
    const bool known = value && (!braced || path[end] == '}');
    if (known) path.replace(at, end - at + (braced ? 1 : 0), *value);
    at += known ? value->size() : 1;
  }
  return fs::absolute(path).lexically_normal();
}

fs::path hub_path(std::initializer_list<const char*> variables, const char* name_in_home) {
  if (const auto path = first_variable(variables)) return expanded(*path);
  const std::string caches = first_variable({"XDG_CACHE_HOME"}).value_or("~/.cache");
  return expanded(first_variable({"HF_HOME"}).value_or(caches + "/huggingface")) / name_in_home;
}

bool has_weights(const fs::path& folder) {
  if (has_file(folder / kWeightsFile)) return true;
  return has_file(folder / kWeightsIndexFile) &&
         std::ranges::all_of(shard_names(folder / kWeightsIndexFile),
                             [&](const std::string& name) { return has_file(folder / name); });
}

/// transformers fetches only the files that it needs, so one vocabulary counts as a tokenizer.
bool has_tokenizer(const fs::path& folder, const fs::path& absent) {
  constexpr std::array kVocabularies = {"tokenizer.json", "tokenizer.model", "vocab.json"};
  const auto in = [](const fs::path& place) {
    return [&place](const char* name) { return has_file(place / name); };
  };
  return std::ranges::any_of(kVocabularies, in(folder)) ||
         std::ranges::all_of(kVocabularies, in(absent));
}

}  // namespace

bool is_hub_id(const std::string& name) {
  const std::size_t slash = name.find('/');
  if (slash == std::string::npos || name.find("--") != std::string::npos ||
      name.find("..") != std::string::npos || name.ends_with(".git") || name.ends_with(".json")) {
    return false;
  }
  std::error_code ignored;
  return is_id_part(name.substr(0, slash)) && is_id_part(name.substr(slash + 1)) &&
         !fs::exists(name, ignored);
}

bool stays_inside(const std::string& name) {
  const fs::path path = name;
  return path.has_filename() && path.is_relative() && printable(name) == name &&
         name.find('\\') == std::string::npos &&
         std::none_of(path.begin(), path.end(),
                      [](const fs::path& part) { return part == ".." || part == "."; });
}

std::vector<std::string> shard_names(const fs::path& index) {
  const Json json = read_json_file(index);
  if (!json.contains("weight_map") || json["weight_map"].empty()) {
    throw InputError(fmt::format("{} has no weight_map", index.string()));
  }
  std::set<std::string> names;
  for (const Json& name : json["weight_map"]) names.insert(plain_text(name));
  for (const std::string& name : names) {
    if (stays_inside(name.starts_with("./") ? name.substr(2) : name)) continue;
    throw InputError(
        fmt::format("{} lists \"{}\", which is outside its folder; take the model from elsewhere",
                    index.string(), quotable(name)));
  }
  return {names.begin(), names.end()};
}

std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = lower_case(first_variable(names).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

fs::path hub_token_file() { return hub_path({"HF_TOKEN_PATH"}, "token"); }

CachedModel::CachedModel(const std::string& id)
    : cache_(hub_path({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, "hub")),
      folder_name_("models--" + joined(split(id, '/'), "--")) {}

fs::path CachedModel::ref() const { return cache_ / folder_name_ / "refs" / "main"; }

fs::path CachedModel::snapshot(const std::string& commit) const {
  return cache_ / folder_name_ / "snapshots" / commit;
}

fs::path CachedModel::blob(const std::string& etag) const {
  return cache_ / folder_name_ / "blobs" / etag;
}

fs::path CachedModel::lock(const std::string& etag) const {
  return cache_ / ".locks" / folder_name_ / (etag + ".lock");
}

fs::path CachedModel::absent(const std::string& commit) const {
  return cache_ / folder_name_ / ".no_exist" / commit;
}

std::string CachedModel::commit() const {
  std::string text;
  std::ifstream(ref()) >> text;
  return stays_inside(text) ? text : "";
}

std::optional<fs::path> CachedModel::find(HubFiles files) const {
  const std::string revision = commit();
  const fs::path folder = snapshot(revision);
  const bool found = !revision.empty() && has_file(folder / kConfigFile) &&
                     (files < HubFiles::tokenizer || has_tokenizer(folder, absent(revision))) &&
                     (files < HubFiles::weights || has_weights(folder));
  return found ? std::optional(folder) : std::nullopt;
}

std::optional<fs::path> CachedModel::find_weights() const {
  const auto folder = find(HubFiles::config);
  return folder && has_weights(*folder) ? folder : std::nullopt;
}

}  // namespace parorch
