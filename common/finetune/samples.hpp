// A token file cut into samples, and the order in which a fine-tune takes them. Like TokenSource's,
// a batch depends only on its step, so every layout and every resumed run sees the same data.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/data/tokens.hpp"
#include "common/finetune/recipe.hpp"

namespace parorch {

/// The file beside `tokens` whose 0s mark the tokens that are no targets: train.mask.npy for
/// train.npy.
std::string mask_path(const std::string& tokens);

/// Likewise train.offsets.npy, which has where each record starts, and then the number of tokens.
std::string offsets_path(const std::string& tokens);

/// Sample k is the ids k·seq … (k+1)·seq. The last may be short; those without a target are left
/// out. Throws InputError.
class Samples {
 public:
  Samples(const std::string& path, int seq, int vocab, const Recipe& recipe = {},
          std::optional<TokenType> raw_type = {});

  [[nodiscard]] std::int64_t size() const { return std::ssize(starts_); }
  [[nodiscard]] bool masked() const { return mask_.has_value(); }
  /// Whether records are kept apart, and for want of offsets end at the model's end tokens.
  [[nodiscard]] bool splits_at_end_tokens() const { return !end_ids_.empty(); }
  /// How many tokens count in the loss, of the samples from `first` to before `end`.
  [[nodiscard]] std::int64_t targets(std::int64_t first, std::int64_t end) const;

  /// Checks every id, and returns a hash of them, of the mask and of where isolated records start.
  /// `tick` is called every million.
  [[nodiscard]] std::string fingerprint(const std::function<void()>& tick = [] {}) const;
  /// As MappedFile has them, for the ids and the mask together.
  [[nodiscard]] std::string version() const;
  [[nodiscard]] bool resized() const;

  /// Moves the last `count` samples into a set of their own.
  Samples split_off(std::int64_t count);

  /// Puts the samples in an order that depends on `key` alone.
  void shuffle(std::uint64_t key);

  /// A step's `tokens` under `masked_loss`, for the part `own` of the `count` samples from `first`
  /// on. Places past the last sample get no targets.
  [[nodiscard]] std::vector<std::int32_t> batch(std::int64_t first, std::int64_t count,
                                                Range own) const;

 private:
  void find_records(const std::vector<int>& end_ids);
  [[nodiscard]] bool starts_record(std::int64_t index) const;
  [[nodiscard]] bool is_target(std::int64_t index) const;

  TokenFile ids_;
  std::optional<TokenFile> mask_;
  int seq_;
  int vocab_;
  bool isolated_;
  std::vector<bool> record_starts_;  ///< By token, from the offsets; or else:
  std::vector<int> end_ids_;
  std::vector<std::int64_t> starts_;
};

/// Takes the recipe's held-out samples from their own file, or else off the end of `training`.
Samples held_out_samples(Samples& training, const Recipe& recipe, const Config& config, int vocab);

}  // namespace parorch
