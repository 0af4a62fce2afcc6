#include "common/data/tokens.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "common/base/error.hpp"
#include "common/base/text.hpp"

namespace parorch {
namespace {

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

}  // namespace

TokenFile::TokenFile(const std::string& path) : file_(path) {
  const std::string_view bytes = file_.bytes();
  if (bytes.starts_with(kNpyMagic)) {
    read_npy_header();
    return;
  }
  if (path.ends_with(".npy") || bytes.starts_with("PK\x03\x04")) {
    throw InputError(fmt::format("{} is no .npy array; write the ids with numpy.save", path));
  }
  if (bytes.size() % 2 != 0) {
    throw InputError(fmt::format(
        "{} has {} bytes, an odd number; tokens are raw little-endian uint16 or a .npy array", path,
        bytes.size()));
  }
  size_ = std::ssize(bytes) / 2;
}

void TokenFile::read_npy_header() {
  const std::string_view bytes = file_.bytes();
  const auto refusal = [&](const std::string& what) {
    return InputError(fmt::format("{} {}", file_.path(), what));
  };
  // The magic, two bytes of version, and the header's length: 2 bytes in version 1, then 4.
  if (bytes.size() < 12) throw refusal("is cut short in its header");
  const std::size_t prefix = bytes[6] == 1 ? 10 : 12;
  start_ =
      prefix + (prefix == 10 ? load<std::uint16_t>(&bytes[8]) : load<std::uint32_t>(&bytes[8]));
  if (start_ > bytes.size()) throw refusal("is cut short in its header");
  const std::string_view header = bytes.substr(prefix, start_ - prefix);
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
  big_endian_ = has(0, ">");
  is_signed_ = has(1, "i");
  item_bytes_ = (*type)[2] - '0';

  const auto stored = static_cast<std::int64_t>(bytes.size() - start_) / item_bytes_;
  const std::string shown = *shape;
  std::ranges::replace(*shape, ',', ' ');
  std::istringstream lengths(*shape);
  size_ = 1;
  int long_axes = 0;
  for (std::int64_t length = 0; lengths >> length; long_axes += length > 1 ? 1 : 0) {
    if (length < 0 || __builtin_mul_overflow(size_, length, &size_)) {
      throw refusal("has a damaged .npy header");
    }
  }
  if (size_ > stored) {
    throw refusal(fmt::format("is cut short: its shape is ({}), and it has {} ids", shown, stored));
  }
  if (long_axes > 1 && header.find("True") != std::string_view::npos) {
    throw refusal("is in Fortran order; save numpy.ascontiguousarray(ids) instead");
  }
}

std::int32_t TokenFile::at(std::int64_t index, int vocab) const {
  const char* item = file_.bytes().data() + start_ + index * item_bytes_;
  const auto byte = [&](int i) { return item[big_endian_ ? i : item_bytes_ - 1 - i]; };
  const bool negative = is_signed_ && static_cast<signed char>(byte(0)) < 0;
  std::uint64_t id = negative ? ~std::uint64_t{0} : 0;
  for (int i = 0; i < item_bytes_; ++i) id = id << 8U | static_cast<unsigned char>(byte(i));
  if (id < static_cast<std::uint64_t>(vocab)) return static_cast<std::int32_t>(id);
  throw InputError(fmt::format(
      "{} has id {} at position {}, and the model's vocabulary is 0 to {}; make the file with this "
      "model's tokenizer",
      file_.path(), negative ? std::to_string(static_cast<std::int64_t>(id)) : std::to_string(id),
      index, vocab - 1));
}

TokenSource::TokenSource(const Config& config, int vocab)
    : key_(random_bits(stable_hash("tokens"), config.seed)),
      vocab_(vocab),
      seq_(config.seq),
      global_batch_(config.global_batch),
      steps_(std::int64_t{config.warmup} + config.steps + 1) {
  if (config.tokens.empty()) return;
  const std::int64_t ids = file_.emplace(config.tokens).size();
  if (ids > seq_) return;
  throw InputError(fmt::format("{} has {} ids, and one sample of seq {} takes {}; give more{}",
                               config.tokens, ids, seq_, seq_ + 1,
                               ids > 1 ? fmt::format(", or use seq {}", ids - 1) : ""));
}

std::int32_t TokenSource::id(std::int64_t sample, std::int64_t position) const {
  if (file_) return file_->at(sample % ((file_->size() - 1) / seq_) * seq_ + position, vocab_);
  return static_cast<std::int32_t>(random_bits(key_, sample * (seq_ + 1) + position) % vocab_);
}

std::vector<std::int32_t> TokenSource::batch(int step, Range samples) const {
  const std::int64_t count = samples.size() * seq_;
  std::vector<std::int32_t> ids(2 * count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t sample = step * global_batch_ + samples.begin + i / seq_;
    ids[i] = id(sample, i % seq_);
    ids[count + i] = id(sample, i % seq_ + 1);
  }
  return ids;
}

void TokenSource::check_ids() const {
  if (!file_) return;
  constexpr std::int64_t kAlwaysChecked = 1 << 24;
  const std::int64_t samples = std::min(steps_ * global_batch_, file_->size() / seq_);
  const std::int64_t count = std::min(file_->size(), std::max(kAlwaysChecked, samples * seq_ + 1));
  for (std::int64_t i = 0; i < count; ++i) static_cast<void>(file_->at(i, vocab_));
}

}  // namespace parorch
