#include "orchestrator/classify/loss_watch.hpp"

#include <algorithm>
#include <array>

#include "common/base/terminal.hpp"

namespace parorch {
namespace {

/// A loss scale halves at each skipped step, and has come from its start to 1 well before this.
constexpr int kMostSkippedSteps = 50;

bool is_letter(char c) { return c >= 'a' && c <= 'z'; }

std::string_view without_separator(std::string_view before) {
  if (!before.empty() && !is_letter(before.back())) before.remove_suffix(1);
  return before;
}

/// Other losses are nan or inf in healthy runs: an empty validation split, a best that is not set.
bool leads_to_training_loss(std::string_view before) {
  constexpr std::array<std::string_view, 7> kWords = {"val",  "valid", "validation", "test",
                                                      "best", "min",   "evaluation"};
  return std::ranges::none_of(kWords, [&](auto word) { return before.ends_with(word); });
}

bool leads_to_gradient_norm(std::string_view before) {
  if (before.ends_with("max_grad")) return false;
  return before.ends_with("grad") || before.ends_with("gradient") || before.ends_with(" g");
}

LoggedValue read_value(std::string_view text) {
  const auto skip = [&](std::string_view prefix) {
    if (text.starts_with(prefix)) text.remove_prefix(prefix.size());
  };
  skip(" is");
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t:='\"")));
  skip("tensor(");
  skip("-");
  if (text.empty()) return LoggedValue::none;
  if (text.front() >= '0' && text.front() <= '9') {
    const std::size_t next = text.find_first_not_of("0.");
    const bool zero = next == std::string_view::npos || text[next] < '1' || text[next] > '9';
    return zero ? LoggedValue::zero : LoggedValue::finite;
  }
  const auto length = std::ranges::find_if_not(text, is_letter) - text.begin();
  const std::string_view word = text.substr(0, static_cast<std::size_t>(length));
  return word == "nan" || word == "inf" || word == "infinity" ? LoggedValue::not_finite
                                                              : LoggedValue::none;
}

LoggedValue read_logged_value(std::string_view line, std::string_view word,
                              bool (*counts)(std::string_view before)) {
  LoggedValue reading = LoggedValue::none;
  for (std::size_t at = line.find(word); at != std::string_view::npos;
       at = line.find(word, at + 1)) {
    if (counts(without_separator(line.substr(0, at))))
      reading = std::max(reading, read_value(line.substr(at + word.size())));
  }
  return reading;
}

}  // namespace

LoggedValue read_loss(std::string_view lower_case_line) {
  return read_logged_value(lower_case_line, "loss", leads_to_training_loss);
}

LoggedValue LossWatch::read(std::string_view line, std::string_view lower_case_line,
                            LineOrigin origin) {
  const auto quoted = [&] {
    return Finding{.clue = Clue::diverged, .line = quotable(line), .origin = origin};
  };
  const LoggedValue loss = read_loss(lower_case_line);
  if (loss == LoggedValue::finite || loss == LoggedValue::zero) bad_loss_.reset();
  if (loss == LoggedValue::not_finite && !bad_loss_) bad_loss_ = quoted();
  const LoggedValue norm = read_logged_value(lower_case_line, "norm", leads_to_gradient_norm);
  if (norm == LoggedValue::not_finite) {
    if (bad_norms_++ == 0) first_bad_norm_ = quoted();
  } else if (norm != LoggedValue::none) {
    bad_norms_ = 0;
    zero_loss_ = false;
  }
  // A finite loss alone takes nothing back: a trainer's summary averages over the good steps.
  zero_loss_ = zero_loss_ || (bad_norms_ > 0 && loss == LoggedValue::zero);
  return loss;
}

const Finding* LossWatch::bad_gradients() const {
  return bad_norms_ > (zero_loss_ ? 1 : kMostSkippedSteps) ? &*first_bad_norm_ : nullptr;
}

}  // namespace parorch
