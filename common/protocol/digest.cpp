#include "common/protocol/digest.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

namespace parorch::protocol {

void to_json(Json& json, const Digest& digest) {
  json = {{"step", digest.step}, {"gradients", Json::array()}, {"fingerprints", Json::array()}};
  for (const GradientPiece& piece : digest.gradients) {
    json["gradients"].push_back(
        {piece.name, piece.first, piece.count, piece.squares, piece.sketch});
  }
  for (const Fingerprint& print : digest.fingerprints) {
    json["fingerprints"].push_back({print.what, print.part, print.hash});
  }
}

void from_json(const Json& json, Digest& digest) {
  const auto number = [](const Json& value) { return value.is_null() ? NAN : value.get<double>(); };
  digest = {.step = json.at("step")};
  for (const Json& row : json.at("gradients")) {
    GradientPiece piece{row.at(0), row.at(1), row.at(2), number(row.at(3))};
    for (std::size_t i = 0; i < piece.sketch.size(); ++i) piece.sketch[i] = number(row.at(4).at(i));
    digest.gradients.push_back(std::move(piece));
  }
  for (const Json& row : json.at("fingerprints")) {
    digest.fingerprints.push_back({row.at(0), row.at(1), row.at(2)});
  }
}

}  // namespace parorch::protocol
