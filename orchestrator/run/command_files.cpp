#include "orchestrator/run/command_files.hpp"

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "common/base/text.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// Null unless it is a regular file. A large one is known by its size and time alone.
Json fingerprint(const std::string& path) {
  constexpr std::uintmax_t kMostReadBytes = 1 << 20;
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error) return nullptr;
  std::ostringstream text;
  if (size == 0 || size > kMostReadBytes) {
    text << size << ' '
         << (size == 0 ? 0 : fs::last_write_time(path, error).time_since_epoch().count());
  } else {
    text << std::ifstream(path, std::ios::binary).rdbuf();
  }
  return hash_text(text.str());
}

/// The words, and their parts as in `--config=a.yaml` and `sh -c "python train.py"`.
std::vector<std::string> possible_paths(const std::vector<std::string>& command) {
  std::vector<std::string> parts;
  for (std::string word : command) {
    std::ranges::replace_if(
        word, [](char c) { return std::string_view("=;&|'\"\n").find(c) != std::string::npos; },
        ' ');
    std::ranges::copy(split(word, ' '), std::back_inserter(parts));
  }
  std::vector<std::string> paths = command;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    paths.push_back(parts[i]);
    if (i == 0 || parts[i - 1] != "-m") continue;
    std::string module = parts[i];
    std::ranges::replace(module, '.', '/');
    paths.insert(paths.end(), {module + ".py", module + "/__main__.py"});
  }
  for (const std::string& word : command) paths.push_back(word.substr(word.find('=') + 1));
  return paths;
}

}  // namespace

Json command_files(const std::vector<std::string>& command) {
  if (command.empty()) return nullptr;
  Json files = Json::object();
  for (const std::string& path : possible_paths(command)) {
    if (files.contains(path) || path.starts_with("/proc/") || path.starts_with("/dev/")) continue;
    if (Json hash = fingerprint(path); !hash.is_null()) files[path] = std::move(hash);
  }
  return files;
}

void forget_outputs(Json& files) {
  constexpr std::array kSources = {".py", ".sh", ".yaml", ".yml", ".toml"};
  for (auto file = files.begin(); file != files.end();) {
    const bool is_source = std::ranges::count(kSources, fs::path(file.key()).extension()) > 0;
    file = is_source || fingerprint(file.key()) == *file ? std::next(file) : files.erase(file);
  }
}

std::optional<std::string> changed_file(const Json& files) {
  if (!files.is_object()) return std::nullopt;
  for (const auto& file : files.items()) {
    // One that is not there, as from another folder, would only make the config fail.
    if (const Json now = fingerprint(file.key()); !now.is_null() && now != file.value())
      return file.key();
  }
  return std::nullopt;
}

}  // namespace parorch
