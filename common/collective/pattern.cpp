#include "common/collective/pattern.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/numbers.hpp"

namespace parorch::comm {
namespace {

/// The data repeats, so a gigabyte costs little more to check than to read. A prime, so that no
/// block that a library could misplace is a multiple of it.
constexpr std::int64_t kPeriod = 65'521;
constexpr int kAllRanks = -1;

/// The type holds every whole number up to this one.
std::int64_t exact_limit(Element element) {
  constexpr std::array<unsigned, 7> kBits = {24, 48, 11, 8, 30, 48, 4};
  return std::int64_t{1} << kBits.at(static_cast<std::size_t>(element));
}

class Values {
 public:
  Values(const Case& test, int size)
      : reduction_(reduces(test.collective) ? test.reduction : Reduction::max),
        whole_(test.element == Element::int32 || test.element == Element::int64),
        limit_(exact_limit(test.element)),
        size_(size),
        terms_(std::min<std::int64_t>(size, limit_ / 2)) {}

  /// One rank's input, or the reduction of all.
  [[nodiscard]] double at(int rank, std::int64_t position) const {
    if (rank != kAllRanks) return static_cast<double>(input(rank, position % kPeriod));
    double result = at(0, position);
    for (int other = 1; other < size_; ++other) {
      const double value = at(other, position);
      result = reduction_ == Reduction::prod  ? result * value
               : reduction_ == Reduction::max ? std::max(result, value)
               : reduction_ == Reduction::min ? std::min(result, value)
                                              : result + value;
    }
    if (reduction_ != Reduction::avg) return result;
    return whole_ ? std::floor(result / size_) : result / size_;
  }

  /// Relative. NCCL averages floats by scaling each term by 1 / size, and each step then rounds.
  [[nodiscard]] double tolerance() const {
    const bool exact =
        reduction_ != Reduction::avg || whole_ || std::has_single_bit(static_cast<unsigned>(size_));
    return exact ? 0 : static_cast<double>(terms_ + 2) / static_cast<double>(limit_);
  }

 private:
  [[nodiscard]] std::int64_t input(int rank, std::int64_t position) const {
    const auto up_to = [&](std::int64_t most) {
      return 1 + static_cast<std::int64_t>(random_bits(random_bits(0, rank), position) % most);
    };
    // Where not every rank can contribute, the ones that do change with the position.
    const std::int64_t turn = (rank + position) % size_;
    switch (reduction_) {
      case Reduction::sum:
      case Reduction::avg:
        return turn < terms_ ? up_to(limit_ / terms_) : 0;
      case Reduction::prod:  // At most 7 × 2^5, which float8 holds.
        return up_to(turn == 0 ? 7 : turn <= 5 ? 2 : 1);
      case Reduction::max:
      case Reduction::min:
        return up_to(limit_);
    }
    unreachable();
  }

  Reduction reduction_;
  bool whole_;
  std::int64_t limit_;
  int size_;
  std::int64_t terms_;
};

/// Where each part of a member's output comes from: a rank's input from some position on.
struct Origin {
  int rank;
  std::int64_t position;
};

std::vector<Origin> origins(Collective collective, Member member, std::int64_t part) {
  using enum Collective;
  const bool for_root = collective == reduce || collective == gather;
  if (collective == barrier || (for_root && member.index != 0)) return {};
  const std::int64_t own = member.index * part;
  if (reduces(collective)) return {{kAllRanks, collective == reducescatter ? own : 0}};
  if (collective == broadcast) return {{0, 0}};
  if (collective == scatter) return {{0, own}};
  if (collective == sendrecv) return {{(member.index + member.size - 1) % member.size, 0}};
  std::vector<Origin> all;
  for (int rank = 0; rank < member.size; ++rank)
    all.push_back({rank, collective == allgather || collective == gather ? 0 : own});
  return all;
}

template <class T>
std::string check_as(const Case& test, Member member, const ReadBytes& read) {
  const Shape shape = shape_of(test, member.size);
  const Values values(test, member.size);
  const double tolerance = values.tolerance();
  std::vector<double> expected(std::min(kPeriod, shape.part));
  std::vector<T> found(expected.size());
  std::int64_t start = 0;
  std::int64_t wrong = 0;
  std::string first;
  for (const Origin& origin : origins(test.collective, member, shape.part)) {
    for (std::int64_t i = 0; i < std::ssize(expected); ++i)
      expected[i] = values.at(origin.rank, origin.position + i);
    for (std::int64_t done = 0; done < shape.part; done += kPeriod) {
      const std::span piece = std::span(found).first(std::min(kPeriod, shape.part - done));
      read((start + done) * std::int64_t{sizeof(T)}, std::as_writable_bytes(piece));
      for (std::int64_t i = 0; i < std::ssize(piece); ++i) {
        const auto value = static_cast<double>(piece[i]);
        if (std::abs(value - expected[i]) <= tolerance * expected[i] || wrong++ > 0) continue;
        first =
            fmt::format("element {} is {} and should be {}", start + done + i, value, expected[i]);
      }
    }
    start += shape.part;
  }
  return wrong == 0 ? "" : fmt::format("{} ({} of {} wrong)", first, wrong, shape.output);
}

}  // namespace

void write_input(const Case& test, Member member, const WriteBytes& write) {
  const std::int64_t count = shape_of(test, member.size).input;
  const Values values(test, member.size);
  with_type(test.element, [&](auto zero) {
    std::vector<decltype(zero)> period(std::min(kPeriod, count));
    for (std::int64_t i = 0; i < std::ssize(period); ++i)
      period[i] = static_cast<decltype(zero)>(values.at(member.index, i));
    for (std::int64_t done = 0; done < count; done += kPeriod) {
      write(done * size_of(test.element),
            std::as_bytes(std::span(period).first(std::min(kPeriod, count - done))));
    }
  });
}

std::string check_output(const Case& test, Member member, const ReadBytes& read) {
  return with_type(test.element,
                   [&](auto zero) { return check_as<decltype(zero)>(test, member, read); });
}

}  // namespace parorch::comm
