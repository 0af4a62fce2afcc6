// A file as read-only memory, so that a rank reads only the pages that it needs.
#pragma once

#include <sys/stat.h>

#include <cstring>
#include <memory>
#include <string>
#include <string_view>

namespace parorch {

class MappedFile {
 public:
  /// Throws InputError.
  explicit MappedFile(const std::string& path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string_view bytes() const { return {data_.get(), size_}; }

  /// Its size and time, as text. A write to the file shows in `bytes`, and changes this. Another
  /// file that takes its name does neither.
  [[nodiscard]] std::string version() const;
  /// Whether it is now shorter or longer than `bytes`. Reading past its end would be fatal.
  [[nodiscard]] bool resized() const { return static_cast<std::size_t>(status().st_size) != size_; }

  /// Leaves what has been read to the page cache, so that it stops counting against the process.
  void release_pages() const;

 private:
  [[nodiscard]] struct stat status() const;

  struct stat opened_ {};
  std::string path_;
  std::size_t size_ = 0;
  std::shared_ptr<char> data_;
};

/// A little-endian value at any alignment.
template <class T>
T load(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

}  // namespace parorch
