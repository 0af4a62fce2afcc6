// --isolate-records: packed records train as they would alone.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "tests/training/cases/finetunes.hpp"

namespace parorch::test {
namespace {

/// Samples that are each packed with records of these lengths, and the same records one a sample.
struct Packing : TempDir {
  Packing(std::string reference, const std::vector<std::vector<int>>& samples)
      : model(std::move(reference)), packed_samples(samples.size()) {
    for (const int length : samples.front()) seq += length;
    std::filesystem::copy("tests/data/reference/" + model, *this / "model");
    Json config = Json::parse(read_text(*this / "model/config.json"));
    if (config.value("max_position_embeddings", seq) < seq) config["max_position_embeddings"] = seq;
    put("model/config.json", config.dump());
    std::string packed;
    std::string offsets;
    std::string apart;
    std::string mask;
    const auto add_offset = [&] {
      const auto offset = static_cast<std::uint16_t>(packed.size());
      offsets.append(reinterpret_cast<const char*>(&offset), sizeof offset);
    };
    for (const std::vector<int>& lengths : samples) {
      for (const int length : lengths) {
        add_offset();
        std::string ids;
        for (std::size_t i = packed.size(); std::ssize(ids) < length; ++i)
          ids += static_cast<char>(i * i % 89 + 3);
        packed += ids;
        apart += ids + std::string(seq - length, 3);
        mask += '\0' + std::string(length - 1, 1) + std::string(seq - length, 0);
        ++records;
      }
    }
    add_offset();
    write_npy(*this / "packed.npy", packed);
    write_npy(*this / "packed.offsets.npy", offsets, 2);
    write_npy(*this / "apart.npy", apart);
    write_npy(*this / "apart.mask.npy", mask);
  }

  /// Each step takes all the samples.
  [[nodiscard]] Finished run(const std::string& tokens, const std::string& flags) const {
    const std::size_t batch = tokens == "apart" ? records : packed_samples;
    return parorch_cli(
        Words{"finetune", "--model", *this / "model", "--out", *this / "out", "--tokens",
              *this / (tokens + ".npy"), "--held-out-tokens", *this / (tokens + ".npy"), "--seq",
              std::to_string(seq), "--global-batch", std::to_string(batch)} +
        words_of("--backend cpu --threads 1 --steps 2 --lr 1e-3 --fresh --json " + flags));
  }

  void check(const Words& layouts) const {
    const Finished alone = run("apart", "--ranks 1");
    REQUIRE_MESSAGE(alone.exit_code == 0, alone.err);
    for (const std::string& layout : layouts) {
      INFO(model, " ", layout);
      const Finished packed = run("packed", "--isolate-records " + layout);
      REQUIRE_MESSAGE(packed.exit_code == 0, packed.err);
      for (const char* path :
           {"/loss/0", "/loss/1", "/grad_norm/0", "/grad_norm/1", "/finetune/held_out/1/loss"}) {
        const Json::json_pointer figure(path);
        CHECK(packed.json().at(figure).get<double>() ==
              doctest::Approx(alone.json().at(figure).get<double>()).epsilon(2e-5));
      }
    }
  }

  std::string model;
  std::size_t packed_samples;
  std::size_t records = 0;
  int seq = 0;
};

TEST_CASE("packed records train as they would alone, under every kind of layout") {
  const std::vector<std::vector<int>> samples = {{2, 9, 13}, {20, 4}};
  Packing("gpt2-odd", samples).check({"--tp 3 --sequence-parallel", "--cp 2 --micro-batch 1"});
  Packing("llama3-odd", samples).check({"--cp 3", "--pp 2 --micro-batch 1 --recompute full"});
  Packing("gpt-oss-tiny", samples).check({"--cp 2"});
}

TEST_CASE("packed records stay apart across the blocks of a long sample") {
  const Packing packing("llama3-odd", {{70, 250, 3, 277}, {590, 10}});
  packing.check({"--ranks 1", "--cp 2"});
  CHECK(packing.run("packed", "").json()["loss"][0].get<double>() !=
        doctest::Approx(packing.run("apart", "").json()["loss"][0].get<double>()).epsilon(1e-4));
  CHECK(says(packing.run("apart", "--isolate-records").err, "cannot tell where the records"));
  write_npy(packing / "packed.offsets.npy", std::string("\0\7", 2));
  CHECK(says(packing.run("packed", "--isolate-records").err, "end at the 1200 ids"));
}

}  // namespace
}  // namespace parorch::test
