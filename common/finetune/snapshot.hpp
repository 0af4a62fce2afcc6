// A fine-tune's checkpoint, which any layout can read: a folder step-N with checkpoint.json and a
// safetensors file from each rank. docs/finetune.md describes it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/json.hpp"
#include "common/data/mapped_file.hpp"
#include "common/program/tensor.hpp"

namespace parorch {

/// How far a fine-tune has come.
struct History {
  Json settings;          ///< The recipe's.
  int step = 0;           ///< Steps done.
  bool finished = false;  ///< If so, its checkpoint has only the master weights.
  std::vector<float> loss;
  Json held_out = Json::array();  ///< Of {step, loss}.
};

/// With the format's version.
Json describe(const History& history);

/// Throws InputError if the file is damaged or from a later release.
History read_history(const std::filesystem::path& file);

/// `count` elements of a whole tensor, such as "mean/ln_f.bias".
struct Slice {
  std::string name;
  Placement placement;
  std::int64_t count = 0;

  /// As a tensor of a rank's file.
  [[nodiscard]] std::string stored_name() const;
};

std::filesystem::path snapshot_folder(const std::filesystem::path& checkpoints, int step);
std::string rank_file_name(int rank);

/// Nothing if there is no whole one.
std::optional<std::filesystem::path> latest_snapshot(const std::filesystem::path& checkpoints);

/// Once the ranks' files are in its draft, makes the snapshot the latest and removes the earlier.
void commit_snapshot(const std::filesystem::path& checkpoints, const History& history,
                     const std::vector<Json>& checksums_by_rank);

/// Removes what a crash left half written, and all snapshots but the latest.
void tidy_snapshots(const std::filesystem::path& checkpoints);

/// Everything here throws InputError.
class Snapshot {
 public:
  explicit Snapshot(const std::filesystem::path& folder);

  [[nodiscard]] const History& history() const { return history_; }

  /// Reads every `readers`-th rank's file, from the `reader`-th on, and compares its checksum if it
  /// has one. `tick` is called every few megabytes.
  void verify(int reader, int readers, const std::function<void()>& tick) const;

  /// The slice's elements from `first` on, from whichever ranks wrote them.
  void read(const Slice& slice, std::int64_t first, std::span<float> values) const;

 private:
  struct Stored {
    Placement placement;
    std::int64_t count = 0;
    const char* data = nullptr;
    std::size_t file = 0;
  };

  void add_file(const std::filesystem::path& path);

  std::filesystem::path folder_;
  History history_;
  std::vector<MappedFile> files_;
  Json checksums_;  ///< Of those. Null in a checkpoint from before they were kept.
  std::map<std::string, std::vector<Stored>> tensors_;
};

}  // namespace parorch
