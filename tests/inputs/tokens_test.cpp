#include "common/data/tokens.hpp"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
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
  [[nodiscard]] TokenSource from(const std::string& bytes,
                                 const std::string& name = "t.npy") const {
    write_text(folder / name, bytes);
    TokenSource source({.global_batch = 2, .seq = 2, .tokens = folder / name}, 300);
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
