#include "common/base/text_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/endian/conversion.hpp>
#include <boost/nowide/convert.hpp>
#include <cerrno>
#include <fstream>

#include "common/base/error.hpp"
#include "common/base/file_kind.hpp"
#include "common/base/text.hpp"

namespace parorch {
namespace {

std::string from_utf16(std::string_view bytes) {
  const auto load =
      bytes[0] == '\xfe' ? boost::endian::load_big_u16 : boost::endian::load_little_u16;
  std::u16string units(bytes.size() / 2, 0);
  for (std::size_t i = 0; i < units.size(); ++i)
    units[i] = load(reinterpret_cast<const unsigned char*>(&bytes[2 * i]));
  return boost::nowide::narrow(units);
}

}  // namespace

bool has_utf16_mark(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
}

std::string as_utf8(std::string bytes, const std::string& name) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  if (std::ranges::count(bytes.substr(0, 2), '\0') == 1) {
    throw InputError(
        fmt::format("{} starts with a NUL, like UTF-16 without a byte-order mark; "
                    "save it as UTF-8, or as UTF-16 with the mark",
                    name));
  }
  if (bytes.starts_with(std::string_view("\xff\xfe\0\0", 4)) ||
      bytes.starts_with(std::string_view("\0\0\xfe\xff", 4))) {
    throw InputError(name + " is in UTF-32; save it as UTF-8");
  }
  if (has_utf16_mark(bytes)) bytes = from_utf16(bytes);
  while (bytes.starts_with(kMark)) bytes.erase(0, kMark.size());
  return bytes;
}

std::size_t utf8_character_bytes(std::string_view text) {
  namespace utf = boost::nowide::utf;
  auto end = text.begin();
  const bool valid = utf::is_valid_codepoint(utf::utf_traits<char>::decode(end, text.end()));
  return valid ? static_cast<std::size_t>(end - text.begin()) : 0;
}

std::string read_text_file(const std::filesystem::path& path, std::int64_t most_bytes) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error))
    throw InputError(fmt::format("{} is a folder; name a file", path.string()));
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw InputError(
        fmt::format("cannot read {}: {}", path.string(), std::generic_category().message(errno)));
  }
  const auto require_fit = [&](std::uintmax_t size) {
    if (size <= static_cast<std::uintmax_t>(most_bytes)) return;
    throw InputError(
        fmt::format("{} is larger than {}, the most for such a file; check its name, or split it",
                    path.string(), format_bytes(most_bytes)));
  };
  std::string bytes;
  if (const std::uintmax_t size = std::filesystem::file_size(path, error); !error) {
    require_fit(size);
    bytes.reserve(size);
  }
  std::array<char, 1 << 14> block{};
  while (file.read(block.data(), block.size()).gcount() > 0) {
    bytes.append(block.data(), static_cast<std::size_t>(file.gcount()));
    require_fit(bytes.size());
  }
  if (file.bad()) throw InputError(fmt::format("cannot read {} to its end", path.string()));
  if (const auto kind = binary_kind(bytes))
    throw InputError(fmt::format("{} is {}", path.string(), *kind));
  return as_utf8(std::move(bytes), path);
}

}  // namespace parorch
