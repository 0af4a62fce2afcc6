#include "orchestrator/input/input_file.hpp"

#include <fmt/format.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <utility>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/text_file.hpp"

namespace parorch {

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      file_(path_ == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path_.c_str(), "rbe"),
            gzclose) {
  if (!file_) {
    throw InputError(
        fmt::format("cannot read {}: {}", path_.string(), std::generic_category().message(errno)));
  }
  ahead_ = read_block();
  ahead_ = as_utf8(has_utf16_mark(ahead_) ? rest() : ahead_, path_);
}

std::string InputFile::next_block() {
  return ahead_.empty() ? read_block() : std::exchange(ahead_, "");
}

std::string InputFile::rest() {
  constexpr std::int64_t kMostBytes = 256'000'000;
  std::string text;
  for (std::string block; !(block = next_block()).empty();) {
    text += block;
    if (std::ssize(text) <= kMostBytes) continue;
    throw InputError(
        fmt::format("{} is larger than {}, which only a trace or a log in UTF-8 may be",
                    path_.string(), format_bytes(kMostBytes)));
  }
  return text;
}

std::string InputFile::read_block() {
  constexpr unsigned kBlockBytes = 1U << 20U;
  std::string block(kBlockBytes, '\0');
  const int size = gzread(file_.get(), block.data(), kBlockBytes);
  int code = Z_OK;
  const std::string problem = gzerror(file_.get(), &code);
  if (size < 0 || code != Z_OK)
    throw InputError(fmt::format("cannot read {}; copy or export it again", problem));
  block.resize(static_cast<std::size_t>(size));
  return block;
}

}  // namespace parorch
