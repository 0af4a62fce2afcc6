#include "common/finetune/samples.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "common/base/error.hpp"

namespace parorch {

std::string mask_path(const std::string& tokens) {
  return std::filesystem::path(tokens).replace_extension(".mask.npy");
}

std::string offsets_path(const std::string& tokens) {
  return std::filesystem::path(tokens).replace_extension(".offsets.npy");
}

Samples::Samples(const std::string& path, int seq, int vocab, const Recipe& recipe,
                 std::optional<TokenType> raw_type)
    : ids_(path, raw_type), seq_(seq), vocab_(vocab), isolated_(recipe.isolate_records) {
  std::error_code absent;
  if (const std::string mask = mask_path(path); std::filesystem::exists(mask, absent)) {
    if (mask_.emplace(mask).size() != ids_.size()) {
      throw InputError(
          fmt::format("{} has {} entries for the {} ids of {}; make both again, or remove the mask",
                      mask, mask_->size(), ids_.size(), path));
    }
  }
  if (isolated_) find_records(recipe.end_ids);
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

void Samples::find_records(const std::vector<int>& end_ids) {
  const std::string path = offsets_path(ids_.path());
  if (std::error_code absent; std::filesystem::exists(path, absent)) {
    const TokenFile offsets(path);
    bool fits = offsets.size() > 0 && offsets.value(offsets.size() - 1) == ids_.size();
    record_starts_.resize(ids_.size() + 1);
    for (std::int64_t i = 0; fits && i < offsets.size(); ++i) {
      const std::int64_t start = offsets.value(i);
      fits = start >= (i == 0 ? 0 : offsets.value(i - 1)) && start <= ids_.size();
      if (fits) record_starts_[start] = true;
    }
    if (fits) return;
    throw InputError(
        fmt::format("the offsets in {} must ascend and end at the {} ids of {}; make both again",
                    path, ids_.size(), ids_.path()));
  }
  // In a conversation, an end token also ends each turn.
  if (!mask_) end_ids_ = end_ids;
  for (std::int64_t i = 1; splits_at_end_tokens() && i <= ids_.size(); ++i) {
    if (starts_record(i)) return;
  }
  throw InputError(fmt::format(
      "--isolate-records cannot tell where the records of {} start: there is no {}, and {}; make "
      "the tokens again with make_tokens.py",
      ids_.path(), path,
      mask_ ? "in masked tokens an end token may end only a turn"
            : "no id is an eos_token_id of the model's config.json"));
}

bool Samples::starts_record(std::int64_t index) const {
  if (!splits_at_end_tokens()) return isolated_ && record_starts_[index];
  return index > 0 && std::ranges::count(end_ids_, ids_.value(index - 1)) > 0;
}

bool Samples::is_target(std::int64_t index) const {
  // A record's first token would be predicted from the record before.
  if (index >= ids_.size() || starts_record(index)) return false;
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

std::string Samples::fingerprint(const std::function<void()>& tick) const {
  std::uint64_t hash = 0;
  for (std::int64_t i = 0; i < ids_.size(); ++i) {
    hash = random_bits(hash, 2 * std::int64_t{ids_.at(i, vocab_)} + (is_target(i) ? 1 : 0));
    if (starts_record(i)) hash = random_bits(hash, i);
    if (i % (1 << 20) == 0) tick();
  }
  return fmt::format("{:016x}", hash);
}

std::string Samples::version() const {
  return ids_.file().version() + " " + (mask_ ? mask_->file().version() : "") + ";";
}

bool Samples::resized() const {
  return ids_.file().resized() || (mask_ && mask_->file().resized());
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
  if (isolated_) batch.resize(3 * tokens, 0);
  for (std::int64_t i = 0; i < tokens && first + own.begin + i / seq_ < size(); ++i) {
    const std::int64_t index = starts_[first + own.begin + i / seq_] + i % seq_;
    if (index < ids_.size()) batch[i] = ids_.at(index, vocab_);
    if (is_target(index + 1)) batch[tokens + i] = ids_.at(index + 1, vocab_);
    if (isolated_ && i % seq_ > 0 && index < ids_.size() && !starts_record(index))
      batch[2 * tokens + i] = batch[2 * tokens + i - 1] + 1;
  }
  batch.push_back(static_cast<std::int32_t>(targets(first, first + count)));
  return batch;
}

Samples held_out_samples(Samples& training, const Recipe& recipe, const Config& config, int vocab) {
  if (recipe.held_out_file.empty()) return training.split_off(recipe.held_out_samples);
  return {recipe.held_out_file, config.seq, vocab, recipe, config.token_type};
}

}  // namespace parorch
