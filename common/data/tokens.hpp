// The token ids that a run trains on. A sample depends only on its number in the whole run, so
// every layout sees the same data.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/config/config.hpp"
#include "common/data/token_formats.hpp"
#include "common/program/tensor.hpp"

namespace parorch {

/// In any of the formats of `token_layout`. Throws InputError.
class TokenFile {
 public:
  explicit TokenFile(const std::string& path, std::optional<TokenType> raw_type = {});

  [[nodiscard]] const MappedFile& file() const { return file_; }
  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] std::int64_t size() const { return layout_.count; }
  [[nodiscard]] std::int64_t value(std::int64_t index) const;
  /// Refuses an id that is not below `vocab`.
  [[nodiscard]] std::int32_t at(std::int64_t index, int vocab) const;

 private:
  MappedFile file_;
  TokenLayout layout_;
};

/// The config's `tokens` file, or else ids drawn from its seed. Throws InputError.
class TokenSource {
 public:
  TokenSource(const Config& config, int vocab);

  /// int32 [2, samples, seq], the inputs and then the targets, for part of a step's global batch.
  [[nodiscard]] std::vector<std::int32_t> batch(int step, Range samples) const;

  /// Looks at every id that the run will read, and at least at the file's first 2^24.
  void check_ids() const;

 private:
  [[nodiscard]] std::int32_t id(std::int64_t sample, std::int64_t position) const;
  void require_unchanged() const;

  std::optional<TokenFile> file_;
  std::string version_;
  std::uint64_t key_;
  int vocab_;
  std::int64_t seq_;
  std::int64_t global_batch_;
  std::int64_t steps_;  ///< With the one after the last, on which the breakdown is taken.
};

}  // namespace parorch
