#include "common/data/token_formats.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>
#include <sstream>

#include "common/base/error.hpp"
#include "common/base/file_kind.hpp"
#include "common/base/text_file.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

constexpr const char* kMakeTokens =
    "Make tokens of text or records with make_tokens.py, or give those to finetune as --data; "
    "write ids with numpy.save";
constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// In a header such as {'descr': '<i8', 'fortran_order': False, 'shape': (3, 4), }, what lies
/// between the first `open` after the key and the next `close`.
std::optional<std::string> npy_field(std::string_view header, std::string_view key, char open,
                                     char close) {
  const std::size_t colon = header.find(':', header.find(key));
  const std::size_t begin = header.find(open, colon);
  if (begin == std::string_view::npos) return std::nullopt;
  const std::size_t end = header.find(close, begin + 1);
  if (end == std::string_view::npos) return std::nullopt;
  return std::string(header.substr(begin + 1, end - begin - 1));
}

TokenLayout npy_layout(const MappedFile& file) {
  TokenLayout layout;
  const std::string_view bytes = file.bytes();
  const auto refusal = [&](const std::string& what) {
    return InputError(fmt::format("{} {}", file.path(), what));
  };
  // The magic, two bytes of version, and the header's length: 2 bytes in version 1, then 4.
  if (bytes.size() < 12) throw refusal("is cut short in its header");
  const std::size_t prefix = bytes[6] == 1 ? 10 : 12;
  layout.start =
      prefix + (prefix == 10 ? load<std::uint16_t>(&bytes[8]) : load<std::uint32_t>(&bytes[8]));
  if (layout.start > bytes.size()) throw refusal("is cut short in its header");
  const std::string_view header = bytes.substr(prefix, layout.start - prefix);
  const auto type = npy_field(header, "descr", '\'', '\'');
  auto shape = npy_field(header, "shape", '(', ')');
  if (!type || !shape) throw refusal("has a damaged .npy header");
  const auto has = [&](std::size_t at, std::string_view choices) {
    return choices.find((*type)[at]) != std::string_view::npos;
  };
  if (type->size() != 3 || !has(0, "<>|=") || !has(1, "iu") || !has(2, "1248")) {
    throw refusal(
        fmt::format("holds '{}' values, and ids are integers; use .astype('int32')", *type));
  }
  layout.big_endian = has(0, ">");
  layout.is_signed = has(1, "i");
  layout.item_bytes = (*type)[2] - '0';

  const auto stored = static_cast<std::int64_t>(bytes.size() - layout.start) / layout.item_bytes;
  const std::string shown = *shape;
  std::ranges::replace(*shape, ',', ' ');
  std::istringstream lengths(*shape);
  layout.count = 1;
  int long_axes = 0;
  for (std::int64_t length = 0; lengths >> length; long_axes += length > 1 ? 1 : 0) {
    if (length < 0 || __builtin_mul_overflow(layout.count, length, &layout.count)) {
      throw refusal("has a damaged .npy header");
    }
  }
  if (layout.count > stored) {
    throw refusal(fmt::format("is cut short: its shape is ({}), and it has {} ids", shown, stored));
  }
  if (long_axes > 1 && header.find("True") != std::string_view::npos) {
    throw refusal("is in Fortran order; save numpy.ascontiguousarray(ids) instead");
  }
  return layout;
}

// ---- Megatron and llm.c

constexpr std::string_view kIndexMagic("MMIDIDX\0\0", 9);

/// The index is its magic, a version, the ids' type, the numbers of sequences and of documents, and
/// then each sequence's int32 length and each one's int64 offset in bytes.
TokenLayout megatron_layout(const MappedFile& file, const MappedFile& index) {
  constexpr std::size_t kHeaderBytes = 34;
  const std::string_view bytes = index.bytes();
  if (bytes.size() < kHeaderBytes || load<std::uint64_t>(&bytes[9]) != 1 ||
      load<std::uint64_t>(&bytes[18]) > (bytes.size() - kHeaderBytes) / 12) {
    throw InputError(index.path() + " is cut short, or not version 1 of Megatron's index");
  }
  // By Megatron's code for the type; negative if it has a sign. 6 and 7 are floats.
  constexpr std::array kItemBytes = {0, 1, -1, -2, -4, -8, 0, 0, 2, 4, 8};
  const auto code = static_cast<unsigned char>(bytes[17]);
  const int item = code < kItemBytes.size() ? kItemBytes.at(code) : 0;
  if (item == 0)
    throw InputError(
        fmt::format("{} has type code {}, which is not an integer", index.path(), code));
  const TokenLayout layout{0, std::ssize(file.bytes()) / std::abs(item), std::abs(item), item < 0};
  std::uint64_t end = 0;
  if (const auto sequences = load<std::uint64_t>(&bytes[18]); sequences > 0) {
    const char* offsets = &bytes[kHeaderBytes + 4 * sequences];
    end = load<std::uint64_t>(offsets + 8 * (sequences - 1)) +
          std::uint64_t{load<std::uint32_t>(offsets - 4)} * layout.item_bytes;
  }
  if (end == file.bytes().size()) return layout;
  throw InputError(fmt::format("{} has {} bytes, and {} describes {}; copy or make both again",
                               file.path(), file.bytes().size(), index.path(), end));
}

/// The header is 256 int32s: a date as its magic, a version, and the number of ids.
std::optional<TokenLayout> llmc_layout(const MappedFile& file) {
  constexpr std::size_t kHeaderBytes = 1024;
  constexpr int kUint16Magic = 20240520;
  constexpr int kUint32Magic = 20240801;
  constexpr std::array kOthers = {20240326, 20240327, 20240328, 20240522, 20240527, 20240803};
  const std::string_view bytes = file.bytes();
  const int magic = bytes.size() < 12 ? 0 : load<std::int32_t>(bytes.data());
  if (std::ranges::count(kOthers, magic) > 0) {
    throw InputError(fmt::format(
        "{} is llm.c's file of a model, a tokenizer or an evaluation (magic {}), not of tokens",
        file.path(), magic));
  }
  if (magic != kUint16Magic && magic != kUint32Magic) return std::nullopt;
  const TokenLayout layout{kHeaderBytes, load<std::uint32_t>(&bytes[8]),
                           magic == kUint16Magic ? 2 : 4};
  const std::size_t end = kHeaderBytes + layout.count * layout.item_bytes;
  if (end == bytes.size()) return layout;
  throw InputError(fmt::format(
      "{} has {} bytes, and its llm.c header counts {} ids, which take {}; copy or make it again",
      file.path(), bytes.size(), layout.count, end));
}

// ---- Raw ids

/// Stretches from all over the file, since its start may be padding. Each keeps its alignment.
std::string spread_sample(std::string_view bytes) {
  constexpr std::size_t kStretchBytes = 4096;
  constexpr std::size_t kStretches = 256;
  const std::size_t stride = std::max(kStretchBytes, bytes.size() / kStretches / 8 * 8);
  std::string sample;
  for (std::size_t at = 0; at < bytes.size(); at += stride)
    sample += bytes.substr(at, kStretchBytes);
  return sample;
}

/// Nearly every run of ids has a byte that text does not.
bool is_plain_text(std::string_view sample, bool named_as_ids) {
  constexpr std::string_view kSpaces = " \t\r\n\f\v\x1b";
  const bool printable = std::ranges::all_of(sample, [&](char byte) {
    return static_cast<unsigned char>(byte) >= ' ' || kSpaces.find(byte) != kSpaces.npos;
  });
  return printable && !sample.empty() &&
         (!named_as_ids || sample.find_first_of(" \n,\"") != sample.npos);
}

/// Whether every `Item` is a plausible id or a label of -100, and not by chance: narrower ids make
/// such numbers only if every second one is tiny.
template <class Item>
bool holds_ids_of(std::string sample, bool big_endian = false) {
  constexpr double kMostVocab = 1 << 20;
  constexpr std::size_t kEnoughToTell = 4;
  if (sample.size() % sizeof(Item) != 0) return false;
  if (big_endian) std::ranges::reverse(sample);
  std::set<int> telling;
  std::size_t nonzero = 0;
  bool any_wide = false;
  for (std::size_t at = 0; at < sample.size(); at += sizeof(Item)) {
    const auto id = static_cast<double>(load<Item>(&sample[at]));
    if (id == -100 || id == -1) continue;
    if (id != std::floor(id) || id < 0 || id >= kMostVocab) return false;
    const int low = static_cast<int>(id) % 65536;
    if (low > 15 && telling.size() < 2 * kEnoughToTell) telling.insert(low);
    nonzero += id > 0 ? 1 : 0;
    any_wide = any_wide || id > 65535;
  }
  return any_wide ? telling.size() == 2 * kEnoughToTell : nonzero >= kEnoughToTell;
}

void refuse_wider_ids(const MappedFile& file, const std::string& sample, int item_bytes) {
  const auto refuse = [&](const char* what, const char* remedy) {
    throw InputError(
        fmt::format("{} holds {}, not {}-bit ids; {}", file.path(), what, 8 * item_bytes, remedy));
  };
  if (item_bytes < 8 && holds_ids_of<std::int64_t>(sample))
    refuse("64-bit ids", "give --token-type int64");
  if (item_bytes > 2) return;
  if (holds_ids_of<std::int32_t>(sample)) refuse("32-bit ids", "give --token-type uint32 or int32");
  const char* convert = "write them as integers with numpy.save, or give --token-type uint16";
  if (holds_ids_of<double>(sample) || holds_ids_of<float>(sample)) refuse("floats", convert);
  if (holds_ids_of<std::int64_t>(sample, true) || holds_ids_of<std::int32_t>(sample, true))
    refuse("big-endian 32- or 64-bit ids", convert);
}

TokenLayout raw_layout(const MappedFile& file, std::optional<TokenType> given) {
  const std::string_view bytes = file.bytes();
  const std::string sample = spread_sample(bytes);
  const std::string extension = lower_case(std::filesystem::path(file.path()).extension().native());
  const std::set<std::string> of_text = {".txt", ".json", ".jsonl", ".csv", ".tsv", ".md"};
  // UTF-16 without its mark is the same as ids that are letters, so only its name tells.
  if (is_plain_text(sample, extension == ".bin") ||
      (!given && !bytes.empty() && (has_utf16_mark(bytes) || of_text.contains(extension)))) {
    const bool is_json = extension.starts_with(".json") || bytes.starts_with("{\"");
    throw InputError(fmt::format("{} is {}, not token ids. {}", file.path(),
                                 is_json ? "JSON text" : "text", kMakeTokens));
  }
  const TokenType type = given.value_or(TokenType::uint16);
  const int item = type == TokenType::uint16 ? 2 : type == TokenType::int64 ? 8 : 4;
  if (bytes.size() % item != 0) {
    throw InputError(fmt::format(
        "{} has {} bytes, {}, so it holds no raw {}-bit ids. {}", file.path(), bytes.size(),
        item == 2 ? "an odd number" : fmt::format("no multiple of {}", item), 8 * item,
        kMakeTokens));
  }
  if (given != TokenType::uint16) refuse_wider_ids(file, sample, item);
  return {0, std::ssize(bytes) / item, item, type == TokenType::int32 || type == TokenType::int64};
}

}  // namespace

TokenLayout token_layout(const MappedFile& file, std::optional<TokenType> raw_type) {
  const std::string& path = file.path();
  const std::string_view bytes = file.bytes();
  if (bytes.starts_with(kNpyMagic)) return npy_layout(file);
  if (bytes.starts_with(kIndexMagic))
    throw InputError(path + " is Megatron's index; give the .bin file that belongs beside it");
  if (const auto kind = binary_kind(bytes))
    throw InputError(fmt::format("{} is {}. {}", path, *kind, kMakeTokens));
  if (path.ends_with(".npy"))
    throw InputError(fmt::format("{} is no .npy array; write the ids with numpy.save", path));
  if (const auto layout = llmc_layout(file)) return *layout;
  const std::string index_path = std::filesystem::path(path).replace_extension(".idx");
  if (std::error_code absent;
      path.ends_with(".bin") && std::filesystem::exists(index_path, absent)) {
    const MappedFile index(index_path);
    if (index.bytes().starts_with(kIndexMagic)) return megatron_layout(file, index);
    if (!raw_type) {
      throw InputError(fmt::format(
          "{} is not Megatron's index; give --token-type for the ids in {}", index_path, path));
    }
  }
  return raw_layout(file, raw_type);
}

}  // namespace parorch
