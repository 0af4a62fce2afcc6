// Keeps what is slow to find (tuned algorithms, compiled attention) for later runs, under
// $PARORCH_CACHE, $XDG_CACHE_HOME/parorch or ~/.cache/parorch. It is only ever a saving: a folder
// that cannot be written, or an entry that is damaged, means finding the value again.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace parorch::cuda {

class DiskCache {
 public:
  /// `scope` names all that the values depend on beside their keys: device and library versions.
  explicit DiskCache(std::string scope);

  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;
  /// Safe beside other processes, on other nodes too.
  void store(const std::string& key, const std::string& value) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;
  [[nodiscard]] std::string header_of(const std::string& key, const std::string& value) const;

  std::string scope_;
  std::filesystem::path folder_;
};

}  // namespace parorch::cuda
