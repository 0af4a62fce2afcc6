#include "common/base/file_kind.hpp"

#include <array>

namespace parorch {

std::optional<std::string> binary_kind(std::string_view bytes) {
  using namespace std::string_view_literals;
  struct Signature {
    std::size_t at;
    std::string_view magic;
    const char* kind;
  };
  constexpr std::array kSignatures = {
      Signature{0, "\x1f\x8b\x08", "compressed with gzip; unpack it with gunzip"},
      Signature{0, "\x28\xb5\x2f\xfd", "compressed with zstd; unpack it with unzstd"},
      Signature{0, "\xfd\x37zXZ\0"sv, "compressed with xz; unpack it with unxz"},
      Signature{4, "1AY&SY", "compressed with bzip2; unpack it with bunzip2"},
      Signature{0, "\x04\x22\x4d\x18", "compressed with lz4; unpack it with unlz4"},
      Signature{257, "ustar\0"sv, "a tar archive; unpack it"},
      Signature{257, "ustar  \0"sv, "a tar archive; unpack it"},
      Signature{0, "PK\x03\x04", "a zip archive, as .npz, .pt and .xlsx files are"},
      Signature{0, "PAR1\x15", "a parquet file"}, Signature{0, "ARROW1", "an Arrow file"},
      Signature{0, "\x89HDF\r\n", "an HDF5 file"}, Signature{0, "GGUF\x03\0"sv, "a GGUF file"},
      Signature{0, "SQLite format 3", "an SQLite database"}, Signature{0, "%PDF-", "a PDF"},
      Signature{0, "{\\rtf1", "rich text; save it as plain text"},
      Signature{0, "version https://git-lfs", "a Git LFS pointer; run `git lfs pull` there"},
      // The upper bytes of the header's length, and its start.
      Signature{4, "\0\0\0\0{\""sv, "a safetensors file"}};
  for (const auto& [at, magic, kind] : kSignatures) {
    if (bytes.size() > at && bytes.substr(at).starts_with(magic)) return kind;
  }
  // These have only a few bytes at either end to go by.
  if (bytes.starts_with("\xff\xff\xff\xff") && bytes.ends_with("\xff\xff\xff\xff\0\0\0\0"sv))
    return "an Arrow file";
  if (bytes.size() > 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5 &&
      (bytes.ends_with("e.") || bytes.ends_with("b.") || bytes.ends_with("u.") ||
       bytes.ends_with("s.") || bytes.ends_with("\x94.")))
    return "a Python pickle";
  return std::nullopt;
}

}  // namespace parorch
