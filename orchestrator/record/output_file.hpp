// A JSON array that keeps what it holds and takes more records: `--output`.
#pragma once

#include <filesystem>

#include "orchestrator/record/fields.hpp"

namespace parorch {

class OutputFile {
 public:
  /// Throws InputError if the file holds something else or cannot be written.
  explicit OutputFile(const std::filesystem::path& path);

  /// Leaves out those that are there already. Throws WriteError.
  void add(const Records& records) const;

 private:
  [[nodiscard]] Records contents() const;

  std::filesystem::path path_;
};

}  // namespace parorch
