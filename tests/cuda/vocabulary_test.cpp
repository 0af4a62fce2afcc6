// The embedding and the loss against their CPU twins.
#include <doctest/doctest.h>

#include "tests/cuda/twin.hpp"

namespace parorch::test {
namespace {

TEST_CASE("embedding, with repeated ids and other ranks' ids") {
  check_twins([](Case& c) {
    constexpr int kSeq = 111;
    constexpr std::int64_t kRows = std::int64_t{90} * kSeq;
    for (const std::int64_t width : {2056, 66}) {
      for (const Range vocab : {Range{0, 509}, Range{256, 509}, Range{509, 509}}) {
        const Tensor ids = c.ids(kRows, 509);
        const Tensor positions = vocab.begin == 0 ? c.input(kSeq * width) : Tensor{};
        c.emit(
            op::Embed{ids, c.input(512 * width), positions, c.output(kRows * width), vocab, kSeq});
        const Tensor grad = c.input(kRows * width);
        c.emit(op::EmbedBackward{ids, grad, c.checked(c.input(512 * width)), vocab});
        c.emit(op::EmbedBackward{ids, grad, c.checked(c.input_fp32(512 * width)), vocab});
      }
    }
  });
}

TEST_CASE("cross-entropy on a whole vocabulary") {
  check_twins([](Case& c) {
    constexpr std::int64_t kRows = 67;
    for (const auto& [vocab, padded] :
         {std::pair{50257, 50304}, {151936, 151936}, {509, 512}, {50, 51}}) {
      c.emit(op::CrossEntropy{c.checked(c.input(kRows * padded, 4)),
                              c.ids(kRows, vocab),
                              {},
                              c.output_fp32(kRows),
                              {0, vocab},
                              0.125F});
    }
  });
}

TEST_CASE("cross-entropy on shards, one of them all padding") {
  float cap = 0;
  SUBCASE("plain") {}
  SUBCASE("with a soft cap") { cap = 6; }
  check_twins([&](Case& c) {
    constexpr std::int64_t kRows = 33;
    constexpr std::int64_t kColumns = 25216;
    constexpr std::array<Range, 3> kShards = {{{0, kColumns}, {kColumns, 50257}, {50257, 50257}}};
    const Tensor targets = c.ids(kRows, 50257);
    const Tensor stats = c.output_fp32(kRows * 3 * 3);
    const Tensor logits = c.checked(c.input(3 * kRows * kColumns, 4));
    for (int rank = 0; rank < 3; ++rank) {
      c.emit(op::LogitStats{logits.part(rank, 3), targets, stats.part(rank, 3), kShards.at(rank),
                            cap});
    }
    for (int rank = 0; rank < 3; ++rank) {
      c.emit(op::CrossEntropy{logits.part(rank, 3),
                              targets,
                              stats,
                              c.output_fp32(kRows),
                              kShards.at(rank),
                              0.125F,
                              {},
                              cap});
    }
  });
}

}  // namespace
}  // namespace parorch::test
