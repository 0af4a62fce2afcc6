#include "common/protocol/digest.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

namespace parorch::protocol {

void to_json(Json& json, const Digest& digest) {
  json = {{"step", digest.step}, {"gradients", Json::array()}, {"fingerprints", Json::array()}};
  for (const GradientSlice& slice : digest.gradients) {
    json["gradients"].push_back(
        {slice.name, slice.first, slice.count, slice.squares, slice.sketch});
  }
  for (const Fingerprint& print : digest.fingerprints) {
    json["fingerprints"].push_back({print.what, print.part, print.hash});
  }
}

void from_json(const Json& json, Digest& digest) {
  const auto number = [](const Json& value) { return value.is_null() ? NAN : value.get<double>(); };
  digest = {.step = json.at("step")};
  for (const Json& row : json.at("gradients")) {
    GradientSlice slice{row.at(0), row.at(1), row.at(2), number(row.at(3))};
    for (std::size_t i = 0; i < slice.sketch.size(); ++i) slice.sketch[i] = number(row.at(4).at(i));
    digest.gradients.push_back(std::move(slice));
  }
  for (const Json& row : json.at("fingerprints")) {
    digest.fingerprints.push_back({row.at(0), row.at(1), row.at(2)});
  }
}

}  // namespace parorch::protocol
