#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "common/data/mapped_file.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

/// A copy of a reference model whose safetensors header can be edited.
struct Folder {
  Folder() {
    std::filesystem::copy("tests/data/reference/gpt2-odd", folder.path());
    const std::string bytes = read_text(weights);
    const auto length = load<std::uint64_t>(bytes.data());
    header = Json::parse(bytes.substr(8, length));
    data = bytes.substr(8 + length);
  }

  /// Gives each tensor bytes of its own, with none between them.
  void repack() {
    std::string packed;
    for (Json& tensor : header) {
      if (!tensor.contains("data_offsets")) continue;
      Json& offsets = tensor["data_offsets"];
      const std::size_t start = packed.size();
      packed.append(data, offsets[0].get<std::size_t>(),
                    offsets[1].get<std::size_t>() - offsets[0].get<std::size_t>());
      offsets = {start, packed.size()};
    }
    data = packed;
  }

  void save() const {
    const std::string text = header.dump();
    std::string length;
    for (unsigned i = 0; i < 8; ++i) length += static_cast<char>(text.size() >> 8 * i);
    write_text(weights, length + text + data);
  }

  [[nodiscard]] Finished run(const Words& more = {}) const {
    return parorch_cli(words_of("run --json --backend cpu --seq 8 --warmup 0 --steps 1") + more +
                       Words{"--model", folder.path(), "--out", folder / "out"});
  }

  void check_refused(const std::string& cause, const Words& more = {}) const {
    const Finished finished = run(more);
    INFO(finished.err);
    CHECK(finished.exit_code == 2);
    CHECK(finished.err.find(cause) != std::string::npos);
    CHECK(finished.err.find(folder.path()) != std::string::npos);
    CHECK_FALSE(std::filesystem::exists(folder / "out/runs"));
  }

  TempDir folder;
  std::string weights = folder / "model.safetensors";
  Json header;
  std::string data;
};

TEST_CASE_FIXTURE(Folder, "other names for the same weights give the same loss") {
  const Json loss = run().json()["loss"];
  REQUIRE(loss.size() == 1);
  Json renamed;
  for (const auto& item : header.items()) {
    renamed[item.key().substr(item.key().find('.') + 1)] = item.value();
  }
  header = renamed;
  header["h.0.attn.bias"] = {{"dtype", "BOOL"}, {"shape", {1, 1, 2, 2}}, {"data_offsets", {0, 4}}};
  header["lm_head.weight"] = renamed["wte.weight"];
  header.erase("wte.weight");
  repack();
  save();
  CHECK(run().json()["loss"] == loss);
}

TEST_CASE_FIXTURE(Folder, "weights that are not the config's are refused by name") {
  const std::string name = "transformer.h.1.mlp.c_fc.weight";
  std::string cause;
  SUBCASE("missing") {
    header.erase(name);
    repack();
    cause = "no tensor h.1.mlp.c_fc.weight";
  }
  SUBCASE("of another shape") {
    header[name]["shape"] = {42, 24};
    cause = name + " has shape [42,24], and config.json gives [24,42]";
  }
  SUBCASE("quantised") {
    header[name]["dtype"] = "I8";
    cause = name + " is I8";
  }
  SUBCASE("of fewer bytes than its type needs") {
    header[name]["dtype"] = "F32";
    cause = name + " has 2016 bytes";
  }
  SUBCASE("left over") {
    header["transformer.h.2.mlp.c_fc.weight"] = Json(header[name]);
    repack();
    cause = "h.2.mlp.c_fc.weight is not part of the model";
  }
  SUBCASE("without offsets") {
    header[name].erase("data_offsets");
    cause = "damaged header";
  }
  SUBCASE("with bytes after them") {
    data += "more";
    cause = "has 4 bytes after its last tensor";
  }
  SUBCASE("in another's place") {
    header[name]["data_offsets"] = Json(header["transformer.h.0.mlp.c_fc.weight"]["data_offsets"]);
    cause = "overlap or leave a gap";
  }
  SUBCASE("cut short") {
    data.pop_back();
    cause = "is cut short";
  }
  save();
  check_refused(cause);
}

TEST_CASE_FIXTURE(Folder, "files that hold no weights are refused") {
  write_text(weights, "version https://git-lfs.github.com/spec/v1\nsize 548105171\n");
  check_refused("git lfs pull");
  write_text(weights, "<html>Not found</html>");
  check_refused("not a safetensors file");
}

TEST_CASE_FIXTURE(Folder, "bad tokens are refused before anything starts") {
  check_refused("No such file", {"--tokens", folder / "absent.bin"});
  write_text(folder / "large.bin", std::string(100, '\xff'));
  check_refused("id 65535 at position 0", {"--tokens", folder / "large.bin"});
}

}  // namespace
}  // namespace parorch::test
