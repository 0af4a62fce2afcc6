// What a rank tells `parorch verify` of its tensors after a step. It is a few hundred bytes a
// tensor whatever the model's size, so it needs no folder that the nodes share.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch::protocol {

/// A job that has this key asks for digests, and a Report's figure of this name is the list of
/// them.
inline constexpr const char* kDigestsKey = "digests";

/// A count sketch: each element is added to one of the sums, with a sign, both drawn from its index
/// in the whole tensor. So the sketches of a tensor's slices add up to the tensor's, however it is
/// cut, and two sketches are about as far apart as their tensors, even if only one element differs.
using Sketch = std::array<double, 32>;

struct GradientSlice {
  std::string name;
  std::int64_t first = 0;  ///< Its first element's index in the whole tensor.
  std::int64_t count = 0;
  double squares = 0;
  Sketch sketch{};
};

/// All ranks that name the same `what` and `part` must have the same bits there.
struct Fingerprint {
  std::string what;  ///< For a person: "the gradient of ln_f.bias".
  std::string part;
  std::uint64_t hash = 0;
};

struct Digest {
  int step = 0;
  std::vector<GradientSlice> gradients;
  std::vector<Fingerprint> fingerprints;
};

/// A number that is not finite comes back as NaN.
void to_json(Json& json, const Digest& digest);
void from_json(const Json& json, Digest& digest);

}  // namespace parorch::protocol
