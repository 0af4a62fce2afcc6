#include "common/data/tokens.hpp"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/config/resolve.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

using Ids = std::vector<std::int32_t>;

std::string packed(const std::vector<std::int64_t>& ids, int item_bytes, bool big_endian = false) {
  std::string bytes;
  for (const std::int64_t id : ids) {
    for (int i = 0; i < item_bytes; ++i) {
      bytes += static_cast<char>(id >> 8 * (big_endian ? item_bytes - 1 - i : i));
    }
  }
  return bytes;
}

std::string npy(const std::string& type, const std::string& shape,
                const std::vector<std::int64_t>& ids, const char* fortran = "False",
                int version = 1) {
  const std::string header = fmt::format(
      "{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n", type, fortran, shape);
  return "\x93NUMPY" + packed({version}, 2) + packed({std::ssize(header)}, version == 1 ? 2 : 4) +
         header + packed(ids, type[2] - '0', type[0] == '>');
}

struct Tokens {
  /// Two samples of two tokens a step, from a vocabulary of 300.
  [[nodiscard]] TokenSource from(const std::string& bytes, const std::string& name = "t.npy",
                                 std::optional<TokenType> type = {}) const {
    write_text(folder / name, bytes);
    TokenSource source({.global_batch = 2, .seq = 2, .tokens = folder / name, .token_type = type},
                       vocab);
    source.check_ids();
    return source;
  }

  [[nodiscard]] std::string refusal(const std::string& bytes,
                                    const std::string& name = "t.npy") const {
    try {
      static_cast<void>(from(bytes, name));
    } catch (const InputError& error) {
      return error.what();
    }
    return "accepted";
  }

  TempDir folder;
  int vocab = 300;
};

TEST_CASE_FIXTURE(Tokens, "samples overlap by their target, and steps wrap round the file") {
  const TokenSource source = from(packed({0, 1, 2, 3, 4, 5, 6, 299}, 2), "t.bin");
  CHECK(source.batch(0, {0, 2}) == Ids{0, 1, 2, 3, 1, 2, 3, 4});
  CHECK(source.batch(1, {0, 2}) == Ids{4, 5, 0, 1, 5, 6, 1, 2});
  CHECK(source.batch(1, {1, 2}) == Ids{0, 1, 1, 2});
}

TEST_CASE_FIXTURE(Tokens, "a .npy array may have any integer type, shape and version") {
  for (const char* type : {"|u1", "|i1", "<u2", ">i2", "<i4", ">u4", "<i8", "<u8"}) {
    CHECK(from(npy(type, "(3,)", {7, 127, 9})).batch(0, {0, 1}) == Ids{7, 127, 127, 9});
  }
  CHECK(from(npy("<i8", "(2, 2)", {1, 258, 3, 4}, "False", 2)).batch(0, {0, 1}) ==
        Ids{1, 258, 258, 3});
}

TEST_CASE_FIXTURE(Tokens, "a bad tokens file is refused with its cause") {
  const std::string good = npy("<i4", "(3,)", {1, 2, 3});
  const std::vector<std::pair<std::string, std::string>> causes = {
      {refusal(npy("<i4", "(4,)", {1, 2, 3, 300})), "id 300 at position 3"},
      {refusal(npy("<i8", "(3,)", {1, -100, 3})), "id -100 at position 1"},
      {refusal(npy("<u8", "(3,)", {1, 2, std::int64_t{1} << 32})), "id 4294967296"},
      {refusal(npy("<f4", "(3,)", {1, 2, 3})), "'<f4'"},
      {refusal(npy("<i4", "(2, 2)", {1, 2, 3, 4}, "True")), "Fortran order"},
      {refusal(npy("<i4", "(2,)", {1, 2})), "has 2 ids, and one sample of seq 2 takes 3"},
      {refusal(good.substr(0, good.size() - 1)), "cut short"},
      {refusal(good.substr(0, 20)), "cut short in its header"},
      {refusal("plain text"), "no .npy array"},
      {refusal("12345", "t.bin"), "an odd number"},
      {refusal("", "t.bin"), "has 0 ids"}};
  for (const auto& cause : causes) {
    CHECK_MESSAGE(cause.first.find(cause.second) != std::string::npos, cause.first);
  }
}

std::vector<std::int64_t> some_ids(int vocab) {
  std::vector<std::int64_t> ids(64);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = (i + 1) * 7919 % vocab;
  return ids;
}

TEST_CASE_FIXTURE(Tokens, "Megatron's and llm.c's files say their type, and raw ones are told") {
  vocab = 130'000;
  const auto narrow = some_ids(50'000);
  const auto wide = some_ids(vocab);
  const auto all = [&](const std::string& bytes, std::optional<TokenType> type = {}) {
    const Ids last = from(bytes, "t.bin", type).batch(15, {0, 1});
    return std::vector<std::int64_t>(last.begin(), last.begin() + 2);
  };
  const std::vector wanted = {wide[60], wide[61]};
  const auto llmc = [](int magic, int count) {
    return packed({magic, 1, count}, 4) + std::string(1012, 0);
  };
  CHECK(all(llmc(20240520, 64) + packed(narrow, 2)) == std::vector{narrow[60], narrow[61]});
  CHECK(all(llmc(20240801, 64) + packed(wide, 4)) == wanted);
  CHECK(says(refusal(llmc(20240801, 65) + packed(wide, 4), "t.bin"), "counts 65 ids"));
  CHECK(says(refusal(llmc(20240522, 64) + packed(narrow, 2), "t.bin"), "not of tokens"));
  CHECK(all(packed(wide, 4), TokenType::uint32) == wanted);
  CHECK(all(packed(wide, 8), TokenType::int64) == wanted);
  CHECK_THROWS_WITH(all(packed(wide, 8), TokenType::int32), doctest::Contains("64-bit ids"));

  const std::string index = std::string("MMIDIDX\0\0", 9) + packed({1}, 8) + '\4' +
                            packed({2, 3}, 8) + packed({24, 40}, 4) + packed({0, 96, 0, 1, 2}, 8);
  folder.put("t.idx", index);
  CHECK(all(packed(wide, 4)) == wanted);
  for (const char* name : {"t", "t.idx"})
    CHECK(resolve_config({{"tokens", folder / name}}).config.tokens == folder / "t.bin");
  CHECK(says(refusal(packed(wide, 2), "t.bin"), "t.idx describes 256"));
  folder.put("t.idx", index.substr(0, 40));
  CHECK(says(refusal(packed(wide, 4), "t.bin"), "t.idx is cut short"));
}

TEST_CASE_FIXTURE(Tokens, "only what looks like uint16 is taken for it") {
  vocab = 65'536;
  std::vector<std::int64_t> padded(4'000'000, 0);
  std::ranges::copy(some_ids(100), padded.begin());
  for (const auto& ids : {padded, some_ids(vocab), some_ids(5), {'a', ' ', 'b', '\n', 'c', 'd'}})
    CHECK(refusal(packed(ids, 2), "t.bin") == "accepted");
  const std::vector<std::pair<std::string, const char*>> causes = {
      {packed(some_ids(50'000), 4), "32-bit ids"},
      {packed(some_ids(260'000), 4), "32-bit ids"},
      {packed(padded, 4), "32-bit ids"},
      {packed(some_ids(260'000), 8), "64-bit ids"},
      {packed(some_ids(50'000), 4, true), "big-endian"},
      {packed({0x3f800000, 0x42280000, 0x447a0000, 0x461c4400}, 4), "floats"},
      {"Caf\xe9 au lait\r\n", "is text"},
      {"\xff\xfe" + packed({'a', 'b', 'c'}, 2), "is text"},
      {R"({"input_ids":[1,2,3]})", "is JSON text"},
      {packed({8}, 8) + R"({"a":{}})", "safetensors"},
      {"PAR1\x15\x04", "parquet"},
      {"\x1f\x8b\x08\x01", "gzip"},
      {"PK\x03\x04", "zip archive"}};
  for (const auto& [bytes, words] : causes) {
    const std::string message = refusal(bytes, "t.bin");
    CHECK_MESSAGE(says(message, words), message);
  }
  CHECK(from(packed(some_ids(50'000), 4), "t.bin", TokenType::uint16).batch(0, {0, 1}) ==
        Ids{7919, 0, 0, 15838});
}

TEST_CASE_FIXTURE(Tokens,
                  "a file that is rewritten ends the run, and one that is replaced does not") {
  const TokenSource replaced = from(packed({1, 2, 3, 4}, 2), "t.bin");
  std::filesystem::remove(folder / "t.bin");
  const TokenSource rewritten = from(packed({5, 6, 7, 8}, 2), "t.bin");
  folder.put("t.bin", "");
  CHECK(replaced.batch(0, {0, 1}) == Ids{1, 2, 2, 3});
  CHECK_THROWS_WITH(static_cast<void>(rewritten.batch(0, {0, 1})), doctest::Contains("changed"));
}

TEST_CASE("random ids depend on the seed and the sample's number, and on nothing else") {
  const auto sample = [](int global_batch, std::uint64_t seed, int step, std::int64_t place) {
    return TokenSource({.global_batch = global_batch, .seq = 64, .seed = seed}, 50)
        .batch(step, {place, place + 1});
  };
  const Ids ids = sample(4, 0, 1, 2);
  CHECK(ids == sample(2, 0, 3, 0));
  CHECK(ids != sample(4, 1, 1, 2));
  CHECK(ids != sample(4, 0, 1, 3));
  CHECK(std::equal(ids.begin() + 1, ids.begin() + 64, ids.begin() + 64));
  CHECK(std::ranges::max(ids) < 50);
}

}  // namespace
}  // namespace parorch::test
