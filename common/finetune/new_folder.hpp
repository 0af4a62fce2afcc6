// Folders that appear whole or not at all, even if the power fails. Everything here throws
// std::system_error, with the path.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

namespace parorch {

/// Where a folder is put together: hidden, beside its place.
std::filesystem::path draft_of(const std::filesystem::path& folder);

/// Moves the draft, whose files have all been closed, to its place, which is absent or empty.
void commit_draft(const std::filesystem::path& folder);

/// A saved model's folder may be there already, as a mount point that cannot be replaced. Its draft
/// then lies inside it.
std::filesystem::path draft_for_saving(const std::filesystem::path& folder);

/// Moves that draft, or what is in it, to its place. The file `last` shows that all is there.
void commit_saved(const std::filesystem::path& folder, const std::filesystem::path& last);

/// Whether the folder has nothing but what a file system or an unfinished `commit_saved` left.
bool is_free_for_saving(const std::filesystem::path& folder, const std::filesystem::path& last);

/// Frees the space of a draft that was never committed.
void discard_saving(const std::filesystem::path& folder, const std::filesystem::path& last);

/// A removal that is cut short leaves a draft, and never part of the folder.
void remove_whole(const std::filesystem::path& folder);

/// The CRC-32 of what had `crc`, and then these bytes.
std::uint32_t crc32_of(std::string_view bytes, std::uint32_t crc = 0);

class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);

  void write(std::string_view bytes);
  template <class Values>
  void write_values(const Values& values) {
    write({reinterpret_cast<const char*>(values.data()), values.size() * sizeof values[0]});
  }
  /// Returns once all is on the disk.
  void close();
  /// Of all that was written.
  [[nodiscard]] std::uint32_t checksum() const { return checksum_; }

 private:
  void sync();

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::size_t unsynced_bytes_ = 0;
  std::uint32_t checksum_ = 0;
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace parorch
