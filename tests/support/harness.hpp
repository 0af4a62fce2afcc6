// Runs the built programs as a user would.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch::test {

using Words = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;

/// A fresh folder, removed at the end of the scope.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ / name; }
  /// Writes a file, and the folders on its way.
  void put(const std::string& name, const std::string& text) const;

 private:
  std::filesystem::path path_;
};

struct Finished {
  int exit_code = 0;  ///< 128 + the signal, if one ended it.
  std::string out;
  std::string err;

  [[nodiscard]] Json json() const;
};

/// A started process, killed at the end of the scope unless it was waited for.
class Child {
 public:
  explicit Child(const Words& command, const Environment& env = {});
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  [[nodiscard]] pid_t pid() const { return pid_; }
  Finished wait();

 private:
  TempDir output_;
  pid_t pid_ = -1;
};

/// The path of one of the build's programs.
std::string built(const std::string& program);

/// Runs `parorch` to its end.
Finished parorch_cli(Words arguments, const Environment& env = {});

Words operator+(Words a, const Words& b);

/// Splits at spaces.
Words words_of(const std::string& text);

/// Whether a JSON string holds these words.
bool says(const Json& text, const std::string& words);

std::string read_text(const std::filesystem::path& path);
void write_text(const std::filesystem::path& path, const std::string& text);

/// Prints why the running case cannot be tried here; the case then returns. A program all of whose
/// cases skip exits with 77, which CTest shows as skipped.
void skip(const std::string& reason);

}  // namespace parorch::test
