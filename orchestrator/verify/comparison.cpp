#include "orchestrator/verify/comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "common/protocol/digest.hpp"

namespace parorch {
namespace {

using protocol::Digest;
using protocol::GradientSlice;

struct Tolerances {
  double loss;
  double gradient;
};

/// Adam turns the rounding of a gradient near zero into a whole step, so the weights drift apart.
Tolerances tolerances(DType dtype, int step, const Comparison& rounding) {
  if (dtype == DType::fp32) return step == 0 ? Tolerances{1e-4, 5e-4} : Tolerances{1e-3, 5e-3};
  return {std::clamp(3 * rounding.max_loss_error, 2e-2, 0.2),
          std::clamp(3 * rounding.max_grad_error, step == 0 ? 0.1 : 0.2, 0.5)};
}

/// A gradient that is zero but for rounding is judged against this share of a typical one.
constexpr double kSmallestScale = 1e-2;

double nan_as_infinity(double error) {
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

/// By step, then by rank.
std::map<int, std::vector<Digest>> digests_of(const GroupOutcome& group) {
  std::map<int, std::vector<Digest>> digests;
  for (const RankReport& rank : group.ranks) {
    for (const Json& digest : rank.figures.at(protocol::kDigestsKey)) {
      digests[digest.at("step")].push_back(digest.get<Digest>());
    }
  }
  return digests;
}

/// Adds up each tensor's slices, a replicated one once.
std::map<std::string, GradientSlice> whole_gradients(const std::vector<Digest>& ranks) {
  std::map<std::string, GradientSlice> tensors;
  std::set<std::pair<std::string, std::int64_t>> seen;
  for (const Digest& rank : ranks) {
    for (const GradientSlice& slice : rank.gradients) {
      if (!seen.emplace(slice.name, slice.first).second) continue;
      GradientSlice& whole = tensors[slice.name];
      whole.name = slice.name;
      whole.count += slice.count;
      whole.squares += slice.squares;
      std::ranges::transform(whole.sketch, slice.sketch, whole.sketch.begin(), std::plus());
    }
  }
  return tensors;
}

/// An error spreads to every layer that the backward pass reaches later, so in this order the first
/// tensor that differs is nearest to the cause. Those outside the layers come last.
std::vector<GradientSlice> in_backward_order(const std::map<std::string, GradientSlice>& tensors) {
  std::vector<GradientSlice> ordered;
  ordered.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) ordered.push_back(tensor);
  std::ranges::stable_sort(ordered, std::greater(), [](const GradientSlice& tensor) {
    const std::size_t digit = tensor.name.find_first_of("0123456789");
    const int layer = digit == std::string::npos ? -1 : std::stoi(tensor.name.substr(digit));
    const auto has = [&](const char* word) { return tensor.name.find(word) != std::string::npos; };
    return std::tuple(layer, has("mlp"), has("ln_2") || has("post_attention"), has("attn"));
  });
  return ordered;
}

class Judge {
 public:
  Judge(DType dtype, const Comparison& rounding) : dtype_(dtype), rounding_(rounding) {}

  void compare_gradients(int step, const std::vector<Digest>& alone,
                         const std::vector<Digest>& ranks) {
    const std::vector<GradientSlice> expected = in_backward_order(whole_gradients(alone));
    std::map<std::string, GradientSlice> found = whole_gradients(ranks);
    double squares = 0;
    double count = 0;
    for (const GradientSlice& tensor : expected) {
      squares += tensor.squares;
      count += static_cast<double>(tensor.count);
    }
    const double tolerance = tolerances(dtype_, step, rounding_).gradient;
    std::vector<std::pair<std::string, double>> differing;
    for (const GradientSlice& tensor : expected) {
      const GradientSlice& other = found[tensor.name];
      double distance = 0;
      for (std::size_t i = 0; i < tensor.sketch.size(); ++i) {
        distance = std::hypot(distance, tensor.sketch[i] - other.sketch[i]);
      }
      const double typical = std::sqrt(squares / count * static_cast<double>(tensor.count));
      const double scale = std::max(std::sqrt(tensor.squares), kSmallestScale * typical);
      double error = distance == 0 ? 0 : nan_as_infinity(distance / scale);
      if (other.count != tensor.count) error = std::max(error, 1.0);
      result.max_grad_error = std::max(result.max_grad_error, error);
      if (error > tolerance) differing.emplace_back(tensor.name, error);
    }
    if (differing.empty() || !result.mismatch.empty()) return;
    result.tensor = differing.front().first;
    fail(step,
         fmt::format("the gradient of {} is {:.2g} from one rank's, and {:g} is allowed; {} of "
                     "{} tensors differ",
                     differing.front().first, differing.front().second, tolerance, differing.size(),
                     expected.size()));
  }

  void compare_replicas(int step, const std::vector<Digest>& ranks) {
    std::map<std::pair<std::string, std::string>, std::pair<std::size_t, std::uint64_t>> first;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      for (const protocol::Fingerprint& print : ranks[rank].fingerprints) {
        const auto& [other, hash] =
            first.try_emplace({print.what, print.part}, rank, print.hash).first->second;
        if (hash == print.hash) continue;
        fail(step,
             fmt::format("ranks {} and {} hold different bits for {}", other, rank, print.what));
      }
    }
  }

  void compare_totals(const protocol::Step& alone, const protocol::Step& other) {
    const Tolerances allowed = tolerances(dtype_, alone.step, rounding_);
    const double loss = alone.loss.value();
    const double norm = alone.grad_norm.value();
    const double loss_error = std::abs(other.loss.value() - loss);
    const double norm_error = other.grad_norm == norm ? 0 : std::abs(*other.grad_norm / norm - 1);
    result.max_loss_error = std::max(result.max_loss_error, loss_error);
    result.max_grad_error = std::max(result.max_grad_error, norm_error);
    if (loss_error > allowed.loss) {
      fail(alone.step,
           fmt::format("the loss is {:.7g}, and {:.7g} on one rank", *other.loss, loss));
    } else if (norm_error > allowed.gradient) {
      fail(alone.step, fmt::format("the gradient norm is {:.7g}, and {:.7g} on one rank",
                                   *other.grad_norm, norm));
    }
  }

  Comparison result;

 private:
  void fail(int step, const std::string& what) {
    if (result.mismatch.empty()) result.mismatch = fmt::format("in step {}, {}", step, what);
  }

  DType dtype_;
  const Comparison& rounding_;
};

}  // namespace

Comparison compare_training(const GroupOutcome& alone, const GroupOutcome& group, DType dtype,
                            const Comparison& rounding) {
  Judge judge(dtype, rounding);
  const auto expected = digests_of(alone);
  const auto found = digests_of(group);
  for (const protocol::Step& step : alone.ranks.front().steps) {
    if (const auto digests = expected.find(step.step); digests != expected.end()) {
      judge.compare_gradients(step.step, digests->second, found.at(step.step));
      judge.compare_replicas(step.step, found.at(step.step));
    }
    for (const RankReport& rank : group.ranks) judge.compare_totals(step, rank.steps.at(step.step));
  }
  return judge.result;
}

}  // namespace parorch
