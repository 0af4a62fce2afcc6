#include "worker/cuda/runtime/disk_cache.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

#include "common/base/text.hpp"

namespace parorch::cuda {
namespace {

std::filesystem::path cache_folder() {
  for (const auto& [variable, below] : {std::pair{"PARORCH_CACHE", ""},
                                        {"XDG_CACHE_HOME", "parorch"},
                                        {"HOME", ".cache/parorch"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return std::filesystem::path(root) / below;
  }
  return {};
}

}  // namespace

DiskCache::DiskCache(std::string scope) : scope_(std::move(scope)), folder_(cache_folder()) {}

std::filesystem::path DiskCache::path_of(const std::string& key) const {
  return folder_ / hash_text(scope_ + key);
}

std::string DiskCache::header_of(const std::string& key, const std::string& value) const {
  return fmt::format("{}; {}; {:016x}", scope_, key, stable_hash(value));
}

std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ifstream file(path_of(key), std::ios::binary);
  std::string header;
  std::getline(file, header);
  std::ostringstream value;
  value << file.rdbuf();
  if (header != header_of(key, value.str())) return std::nullopt;
  return value.str();
}

void DiskCache::store(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  const std::string draft = fmt::format("{}.{:08x}", path_of(key).string(), std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << header_of(key, value) << '\n' << value;
  file.close();
  if (file) std::filesystem::rename(draft, path_of(key), ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace parorch::cuda
