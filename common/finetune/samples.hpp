// A token file cut into samples, and the order in which a fine-tune takes them. Like TokenSource's,
// a batch depends only on its step, so every layout and every resumed run sees the same data.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/data/tokens.hpp"
#include "common/finetune/recipe.hpp"

namespace parorch {

/// The file beside `tokens` whose 0s mark the tokens that are no targets: train.mask.npy for
/// train.npy.
std::string mask_path(const std::string& tokens);

/// Sample k is the ids k·seq … (k+1)·seq. The last may be short; those without a target are left
/// out. Throws InputError.
class Samples {
 public:
  Samples(const std::string& path, int seq, int vocab);

  [[nodiscard]] std::int64_t size() const { return std::ssize(starts_); }
  [[nodiscard]] bool masked() const { return mask_.has_value(); }
  /// How many tokens count in the loss, of the samples from `first` to before `end`.
  [[nodiscard]] std::int64_t targets(std::int64_t first, std::int64_t end) const;

  /// Checks every id, and returns a hash of them and of the mask.
  [[nodiscard]] std::uint64_t fingerprint() const;

  /// Moves the last `count` samples into a set of their own.
  Samples split_off(std::int64_t count);

  /// Puts the samples in an order that depends on `key` alone.
  void shuffle(std::uint64_t key);

  /// A step's `tokens` under `masked_loss`, for the part `own` of the `count` samples from `first`
  /// on. Places past the last sample get no targets.
  [[nodiscard]] std::vector<std::int32_t> batch(std::int64_t first, std::int64_t count,
                                                Range own) const;

 private:
  [[nodiscard]] bool is_target(std::int64_t index) const;

  TokenFile ids_;
  std::optional<TokenFile> mask_;
  int seq_;
  int vocab_;
  std::vector<std::int64_t> starts_;
};

/// Takes the recipe's held-out samples from their own file, or else off the end of `training`.
Samples held_out_samples(Samples& training, const Recipe& recipe, int seq, int vocab);

}  // namespace parorch
