// A file or pipe that is read once from start to end, gzipped or not.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct gzFile_s;

namespace parorch {

/// All of it throws InputError. UTF-16 comes as UTF-8.
class InputFile {
 public:
  /// "-" is standard input.
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The first megabyte, until a block has been taken.
  [[nodiscard]] std::string_view head() const { return ahead_; }
  /// Empty at the end.
  std::string next_block();
  /// All that is left.
  std::string rest();

 private:
  std::string read_block();

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::string ahead_;
};

}  // namespace parorch
