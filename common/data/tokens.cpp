#include "common/data/tokens.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/text.hpp"

namespace parorch {

TokenFile::TokenFile(const std::string& path, std::optional<TokenType> raw_type)
    : file_(path), layout_(token_layout(file_, raw_type)) {}

std::int64_t TokenFile::value(std::int64_t index) const {
  const char* item = file_.bytes().data() + layout_.start + index * layout_.item_bytes;
  const auto byte = [&](int i) {
    return item[layout_.big_endian ? i : layout_.item_bytes - 1 - i];
  };
  const bool negative = layout_.is_signed && static_cast<signed char>(byte(0)) < 0;
  std::uint64_t id = negative ? ~std::uint64_t{0} : 0;
  for (int i = 0; i < layout_.item_bytes; ++i) id = id << 8U | static_cast<unsigned char>(byte(i));
  return static_cast<std::int64_t>(id);
}

std::int32_t TokenFile::at(std::int64_t index, int vocab) const {
  const std::int64_t id = value(index);
  if (id >= 0 && id < vocab) return static_cast<std::int32_t>(id);
  throw InputError(fmt::format(
      "{} has id {} at position {}, and the model's vocabulary is 0 to {}; make the file with this "
      "model's tokenizer",
      file_.path(),
      layout_.is_signed ? std::to_string(id) : std::to_string(static_cast<std::uint64_t>(id)),
      index, vocab - 1));
}

TokenSource::TokenSource(const Config& config, int vocab)
    : key_(random_bits(stable_hash("tokens"), config.seed)),
      vocab_(vocab),
      seq_(config.seq),
      global_batch_(config.global_batch),
      steps_(std::int64_t{config.warmup} + config.steps + 1) {
  if (config.tokens.empty()) return;
  const std::int64_t ids = file_.emplace(config.tokens, config.token_type).size();
  version_ = file_->file().version();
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
  require_unchanged();
  const std::int64_t count = samples.size() * seq_;
  std::vector<std::int32_t> ids(2 * count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t sample = step * global_batch_ + samples.begin + i / seq_;
    ids[i] = id(sample, i % seq_);
    ids[count + i] = id(sample, i % seq_ + 1);
  }
  require_unchanged();
  return ids;
}

void TokenSource::require_unchanged() const {
  if (!file_ || file_->file().version() == version_) return;
  throw InputError(fmt::format(
      "the tokens in {} have changed during the run; leave the file alone, or run on a copy",
      file_->path()));
}

void TokenSource::check_ids() const {
  if (!file_) return;
  constexpr std::int64_t kAlwaysChecked = 1 << 24;
  const std::int64_t samples = std::min(steps_ * global_batch_, file_->size() / seq_);
  const std::int64_t count = std::min(file_->size(), std::max(kAlwaysChecked, samples * seq_ + 1));
  for (std::int64_t i = 0; i < count; ++i) static_cast<void>(file_->at(i, vocab_));
}

}  // namespace parorch
