// Folders that appear whole or not at all, even if the power fails. Everything here throws
// std::system_error, with the path.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

namespace parorch {

/// Where a folder is put together: hidden, beside its place.
std::filesystem::path draft_of(const std::filesystem::path& folder);

/// Moves the draft, whose files have all been closed, to its place, which is absent or empty.
void commit_draft(const std::filesystem::path& folder);

/// A removal that is cut short leaves a draft, and never part of the folder.
void remove_whole(const std::filesystem::path& folder);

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

 private:
  void sync();

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::size_t unsynced_bytes_ = 0;
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace parorch
