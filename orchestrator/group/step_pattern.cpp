#include "orchestrator/group/step_pattern.hpp"

#include <fmt/format.h>

#include <boost/regex.hpp>
#include <cmath>

#include "common/base/error.hpp"
#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/group/rank_messages.hpp"

namespace parorch {
namespace {

constexpr double kShortestStepMs = 1;

boost::regex compiled(const std::string& pattern) {
  static const std::vector<std::string> known = {"ms", "s", "loss", "memory_gb", "memory_gib"};
  // Escapes are matched too, so that \(?P<x> is left alone.
  static const boost::regex named_group(R"(\\.|\(\?(P?)<(\w+)>)");
  std::string perl = pattern;
  std::size_t removed = 0;
  for (boost::sregex_iterator next(pattern.begin(), pattern.end(), named_group), end; next != end;
       ++next) {
    const boost::smatch& group = *next;
    if (!group[2].matched) continue;
    if (std::ranges::count(known, group.str(2)) == 0) {
      throw InputError(fmt::format("step_pattern has a group named {}, and the names are {}",
                                   group.str(2), joined(known)));
    }
    if (group.length(1) > 0) perl.erase(group.position(1) - removed++, 1);
  }
  try {
    return boost::regex(perl);
  } catch (const boost::regex_error& error) {
    throw InputError(fmt::format("step_pattern is not a regular expression: {}", error.what()));
  }
}

std::optional<double> number_in(const boost::cmatch& match, const char* name) {
  if (!match[name].matched) return std::nullopt;
  std::string text = match[name].str();
  std::erase(text, ' ');
  if (text.starts_with('+')) text.erase(0, 1);
  if (text.ends_with('.') || text.ends_with(',')) text.pop_back();
  // A comma is a thousands' separator only beside a decimal point.
  if (const std::size_t point = text.find('.');
      point != std::string::npos && text.rfind(',') < point)
    std::erase(text, ',');
  const std::optional<double> value = parse_number<double>(text);
  const bool is_measure = std::string_view(name) != "loss";
  if (!value || (is_measure && (!std::isfinite(*value) || *value < 0))) {
    throw InputError(fmt::format("step_pattern's group {} took \"{}\", which is not a plain number",
                                 name, quotable(match[name].str())));
  }
  return value;
}

}  // namespace

struct StepReader::Expression {
  boost::regex regex;
};

bool StepReader::Rank::repeats(const std::string& text) {
  static const boost::regex whole_number(R"((?<![\d.])\d{1,9}(?!\.?\d))");
  boost::smatch found;
  if (!boost::regex_search(text, found, whole_number)) return false;
  const int number = std::stoi(found.str());
  if (counter == number) return counts;
  counts = counter && number == *counter + 1;
  counter = number;
  return false;
}

void check_step_pattern(const std::string& pattern) { compiled(pattern); }

StepReader::StepReader(const std::string& pattern)
    : expression_(std::make_shared<const Expression>(Expression{compiled(pattern)})) {}

void StepReader::feed(std::size_t rank, OutputStream stream, std::string_view bytes, double now_s,
                      RankMessages& messages) {
  if (messages.timed_by_hook()) return;
  ranks_[rank].lines.at(static_cast<std::size_t>(stream)).feed(bytes, [&](std::string_view line) {
    read(rank, line, now_s, messages);
  });
}

void StepReader::read(std::size_t number, std::string_view line, double now_s,
                      RankMessages& messages) {
  boost::cmatch match;
  try {
    if (!boost::regex_search(line.data(), line.data() + line.size(), match, expression_->regex))
      return;
  } catch (const std::runtime_error&) {
    throw InputError("step_pattern backtracks too much on the line: " + quotable(line));
  }
  Rank& rank = ranks_[number];
  const bool has_time = match["ms"].matched || match["s"].matched;
  if (!has_time && rank.repeats(match.str())) return;
  protocol::Step step{rank.steps++, number_in(match, "ms"), number_in(match, "loss")};
  if (const auto seconds = number_in(match, "s")) step.ms = *seconds * 1e3;
  if (!step.ms && step.step > 0) {
    step.ms = (now_s - rank.last_s) * 1e3;
    came_together_ = came_together_ || *step.ms < kShortestStepMs;
  }
  rank.last_s = now_s;
  rank.peak_bytes = std::max({rank.peak_bytes, number_in(match, "memory_gb").value_or(0) * 1e9,
                              number_in(match, "memory_gib").value_or(0) * 0x1p30});
  Json& figures = messages.report(static_cast<int>(number)).figures;
  if (rank.peak_bytes > 0 && !figures.contains("peak_reserved_bytes"))  // Else the hook has it.
    figures["peak_bytes"] = std::llround(rank.peak_bytes);
  messages.note_timed(number, step);
}

std::optional<std::string> StepReader::note() const {
  if (!came_together_) return std::nullopt;
  return "lines that match step_pattern came at once, so the times between them are not the "
         "steps': match one line a step, have the program flush it, or give the pattern a group ms";
}

}  // namespace parorch
