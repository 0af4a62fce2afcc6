#include "common/base/text_file.hpp"

#include <fmt/format.h>

#include <array>
#include <cerrno>
#include <fstream>

#include "common/base/error.hpp"
#include "common/base/text.hpp"

namespace parorch {
namespace {

void append_utf8(std::string& text, std::uint32_t code) {
  constexpr std::array<std::uint32_t, 4> kLeads = {0, 0xc0, 0xe0, 0xf0};
  unsigned tail = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(kLeads.at(tail) | (code >> (6 * tail)));
  while (tail-- > 0) text += static_cast<char>(0x80U | ((code >> (6 * tail)) & 0x3fU));
}

std::string from_utf16(std::string_view bytes) {
  const bool big_endian = bytes[0] == '\xfe' || bytes[0] == '\0';
  const auto unit = [&](std::size_t i) -> std::uint32_t {
    if (i + 1 >= bytes.size()) return 0;
    return 256U * static_cast<unsigned char>(bytes[big_endian ? i : i + 1]) +
           static_cast<unsigned char>(bytes[big_endian ? i + 1 : i]);
  };
  std::string text;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
    std::uint32_t code = unit(i);
    if ((code & 0xfc00U) == 0xd800 && (unit(i + 2) & 0xfc00U) == 0xdc00) {
      i += 2;
      code = 0x10000 + ((code & 0x3ffU) << 10U) + (unit(i) & 0x3ffU);
    } else if ((code & 0xf800U) == 0xd800) {
      code = 0xfffd;
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

bool is_utf16(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return true;
  const auto zero = [&](std::size_t i) { return bytes[i] == '\0'; };
  return bytes.size() >= 4 && zero(0) != zero(1) && zero(0) == zero(2) && zero(1) == zero(3);
}

std::string as_utf8(std::string bytes) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  if (is_utf16(bytes)) bytes = from_utf16(bytes);
  while (bytes.starts_with(kMark)) bytes.erase(0, kMark.size());
  return bytes;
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
  return as_utf8(std::move(bytes));
}

}  // namespace parorch
