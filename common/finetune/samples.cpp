#include "common/finetune/samples.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "common/base/error.hpp"

namespace parorch {

std::string mask_path(const std::string& tokens) {
  return std::filesystem::path(tokens).replace_extension(".mask.npy");
}

Samples::Samples(const std::string& path, int seq, int vocab)
    : ids_(path), seq_(seq), vocab_(vocab) {
  std::error_code absent;
  if (const std::string mask = mask_path(path); std::filesystem::exists(mask, absent)) {
    if (mask_.emplace(mask).size() != ids_.size()) {
      throw InputError(
          fmt::format("{} has {} entries for the {} ids of {}; make both again, or remove the mask",
                      mask, mask_->size(), ids_.size(), path));
    }
  }
  for (std::int64_t start = 0; start + 1 < ids_.size(); start += seq_) {
    int position = 1;
    while (position <= seq_ && !is_target(start + position)) ++position;
    if (position <= seq_) starts_.push_back(start);
  }
  if (starts_.empty()) {
    throw InputError(fmt::format("{} has no token to predict{}", path,
                                 mask_ ? ", since its mask leaves out all" : "; give more text"));
  }
}

bool Samples::is_target(std::int64_t index) const {
  if (index >= ids_.size()) return false;
  try {
    return !mask_ || mask_->at(index, 2) == 1;
  } catch (const InputError&) {
    throw InputError(
        fmt::format("{} has neither 0 nor 1 at position {}; a mask has 1 for each token that "
                    "counts in the loss",
                    mask_->path(), index));
  }
}

std::int64_t Samples::targets(std::int64_t first, std::int64_t end) const {
  std::int64_t count = 0;
  for (std::int64_t sample = first; sample < std::min(end, size()); ++sample) {
    for (int i = 1; i <= seq_; ++i) count += is_target(starts_[sample] + i) ? 1 : 0;
  }
  return count;
}

std::uint64_t Samples::fingerprint() const {
  std::uint64_t hash = 0;
  for (std::int64_t i = 0; i < ids_.size(); ++i)
    hash = random_bits(hash, 2 * std::int64_t{ids_.at(i, vocab_)} + (is_target(i) ? 1 : 0));
  return hash;
}

Samples Samples::split_off(std::int64_t count) {
  Samples last = *this;
  last.starts_.erase(last.starts_.begin(), last.starts_.end() - count);
  starts_.resize(size() - count);
  return last;
}

// Not std::shuffle, whose order differs between standard libraries.
void Samples::shuffle(std::uint64_t key) {
  std::ranges::sort(starts_, {}, [&](std::int64_t start) { return random_bits(key, start); });
}

std::vector<std::int32_t> Samples::batch(std::int64_t first, std::int64_t count, Range own) const {
  const std::int64_t tokens = own.size() * seq_;
  std::vector<std::int32_t> batch(tokens, 0);
  batch.resize(2 * tokens, -1);
  for (std::int64_t i = 0; i < tokens && first + own.begin + i / seq_ < size(); ++i) {
    const std::int64_t index = starts_[first + own.begin + i / seq_] + i % seq_;
    if (index < ids_.size()) batch[i] = ids_.at(index, vocab_);
    if (is_target(index + 1)) batch[tokens + i] = ids_.at(index + 1, vocab_);
  }
  batch.push_back(static_cast<std::int32_t>(targets(first, first + count)));
  return batch;
}

Samples held_out_samples(Samples& training, const Recipe& recipe, int seq, int vocab) {
  if (recipe.held_out_file.empty()) return training.split_off(recipe.held_out_samples);
  return {recipe.held_out_file, seq, vocab};
}

}  // namespace parorch
