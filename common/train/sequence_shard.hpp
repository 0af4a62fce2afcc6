// A context-parallel rank's part of every sequence. A sequence is cut into 2 · cp chunks, which are
// dealt out in zigzag: rank r has chunks r and 2 · cp - 1 - r. Under a causal mask, the queries of
// every rank then see equally many keys.
#pragma once

#include "common/train/mesh.hpp"

namespace parorch {

struct SequenceShard {
  int seq = 0;
  Axis rank;

  /// How many this rank has. A rank on its own has the whole sequence as one.
  [[nodiscard]] int chunks() const { return rank.size == 1 ? 1 : 2; }
  [[nodiscard]] int chunk_tokens() const { return seq / rank.size / chunks(); }
  /// The position of the first token of this rank's `chunk`.
  [[nodiscard]] int start(int chunk) const {
    return chunk_tokens() * (chunk == 0 ? rank.index : 2 * rank.size - 1 - rank.index);
  }
};

}  // namespace parorch
