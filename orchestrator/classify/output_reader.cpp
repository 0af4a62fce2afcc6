#include "orchestrator/classify/output_reader.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"

namespace parorch {
namespace {

constexpr std::size_t kMaxFindings = 32;
constexpr std::size_t kRecentLineBytes = 401;  // One more than is quoted, so that a cut shows.
constexpr double kForgetAfterS = 60;
/// The lines of one exception's message come within this time.
constexpr double kOneMessageS = 1;
constexpr auto npos = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || is_digit(c) || c == '_' || c == '.';
}

std::string_view leading_name(std::string_view line) {
  const auto length = std::ranges::find_if_not(line, is_name_character) - line.begin();
  return line.substr(0, static_cast<std::size_t>(length));
}

/// Removes "[rank3]:" and the like. True if it is the "[rank3]: " of PyTorch's sys.excepthook.
bool strip_rank_prefix(std::string_view& line) {
  if (!line.starts_with('[')) return false;
  const std::string_view name = leading_name(line.substr(1));
  if (!line.substr(name.size() + 1).starts_with("]:")) return false;
  line.remove_prefix(name.size() + 3);
  if (!line.starts_with(' ')) return false;
  line.remove_prefix(1);
  return name.starts_with("rank");
}

/// "KeyError: 'x'", or what C++, Rust and C's assert() print in its place.
bool names_exception(std::string_view line) {
  const std::string_view name = leading_name(line);
  if (name.size() > 5 && (name.ends_with("Error") || name.ends_with("Exception"))) {
    return name.size() == line.size() || line[name.size()] == ':';
  }
  return line.starts_with("  what():") || line.ends_with("' failed.") ||
         (line.starts_with("thread '") && line.find("panicked at") != npos);
}

/// "step 12 ...", "Epoch: 3 ...", " iteration  100/ 200 ...".
bool counts_steps(std::string_view lower) {
  lower.remove_prefix(std::min(lower.size(), lower.find_first_not_of(" [")));
  for (const std::string_view word : {"step", "iteration", "iter", "epoch"}) {
    if (!lower.starts_with(word)) continue;
    const std::size_t next = lower.find_first_not_of(" :=", word.size());
    return next != npos && is_digit(lower[next]) && lower.find("fail") == npos &&
           lower.find("error") == npos;
  }
  return false;
}

/// torchrun's "failed (exitcode: 1) local_rank: 3 (pid: ...", or mp.spawn's "-- Process 3
/// terminated with the following error" and "process 3 terminated with signal".
std::optional<int> rank_that_launcher_blames(std::string_view line) {
  const bool spawned = line.find(" terminated with ") != npos;
  const std::string_view before = spawned ? "rocess " : ") local_rank: ";
  const std::size_t at = line.find(before, spawned ? 0 : line.find("failed (exitcode: "));
  if (at == npos) return std::nullopt;
  if (spawned && !line.starts_with("-- Process ") && line.find("ProcessExitedException") == npos)
    return std::nullopt;
  line.remove_prefix(at + before.size());
  return take_number<int>(line);
}

bool has_any(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return text.find(word) != npos; });
}

/// A traceback's line for a file that is neither Python's nor an installed package's.
bool is_user_frame(std::string_view line) {
  return line.starts_with("  File \"") && !has_any(line, {"-packages/", "/lib/python", "File \"<"});
}

constexpr std::initializer_list<Clue> kOfCollectives = {Clue::comm_own,  Clue::mismatch,
                                                        Clue::comm_link, Clue::comm_vague,
                                                        Clue::peer_lost, Clue::waited};

/// An exception of a type that no collective library raises, such as an HTTP client's, which words
/// a lost connection as they do.
bool is_foreign_exception(std::string_view lower) {
  const std::string_view type = leading_name(lower);
  if (!type.ends_with("error") && !type.ends_with("exception")) return false;
  return type != "error" && type != "exception" && type != "timeouterror" &&
         !has_any(type, {"runtime", "torch", "dist", "nccl", "gloo", "jax", "xla", "tensorflow",
                         "horovod", "mpi4py", "raytask", "rendezvous"});
}

}  // namespace

void OutputReader::feed(OutputStream stream, std::string_view bytes, double now_s) {
  now_s_ = now_s;
  if (!uncaught_) survived(now_s - kForgetAfterS);
  streams_.at(static_cast<std::size_t>(stream)).splitter.feed(bytes, [&](std::string_view line) {
    // Only on the same stream: a buffered standard output arrives after the error that ended it.
    if (!read_line(stream, line) || uncaught_) return;
    std::erase_if(findings_, [&](const Finding& finding) {
      return finding.stream == stream &&
             !is_one_of(finding.clue, {Clue::hardware_fault, Clue::device_fault});
    });
  });
}

void OutputReader::flush() {
  for (const OutputStream stream : {OutputStream::out, OutputStream::err}) {
    streams_.at(static_cast<std::size_t>(stream)).splitter.flush([&](std::string_view line) {
      read_line(stream, line);
    });
  }
}

void OutputReader::survived(double until_s) {
  std::erase_if(findings_, [&](const Finding& finding) { return finding.at_s < until_s; });
  if (findings_.empty()) uncaught_ = false;
}

bool OutputReader::read_saved(std::string_view line, double now_s, LineOrigin origin) {
  now_s_ = now_s;
  origin_ = origin;
  return read_line(OutputStream::err, line);
}

void OutputReader::forget_above(std::int64_t line_number) {
  const auto above = [&](const Finding& finding) { return finding.origin.number < line_number; };
  if (std::erase_if(findings_, above) > 0 && findings_.empty()) uncaught_ = false;
}

void OutputReader::merge(const OutputReader& other) {
  // Each reader has counted only its own tracebacks.
  const auto begun_by = [](const std::vector<Finding>& findings, double at_s) {
    const auto next = std::ranges::upper_bound(findings, at_s, {}, &Finding::at_s);
    return next == findings.begin() ? 0 : std::prev(next)->traceback;
  };
  std::vector<Finding> added = other.findings_;
  for (Finding& finding : added) finding.traceback += begun_by(findings_, finding.at_s);
  for (Finding& finding : findings_) finding.traceback += begun_by(other.findings_, finding.at_s);
  std::ranges::move(added, std::back_inserter(findings_));
  std::ranges::stable_sort(findings_, {}, &Finding::at_s);
  while (findings_.size() > kMaxFindings) findings_.erase(findings_.begin() + kMaxFindings / 2);
  tracebacks_ = findings_.empty() ? 0 : findings_.back().traceback;
  uncaught_ = uncaught() || other.uncaught();
  if (!losses_.diverged()) losses_ = other.losses_;
  if (other.now_s_ > now_s_) streams_ = other.streams_;
  now_s_ = std::max(now_s_, other.now_s_);
}

std::vector<OutputReader> OutputReader::split() const {
  std::vector<OutputReader> parts;
  for (const Finding& finding : findings_) {
    // Where two tracebacks were interleaved, the second exception ends none.
    const bool stray = finding.signature == nullptr && !finding.ends_traceback;
    if (parts.empty() || stray || parts.back().tracebacks_ != finding.traceback)
      parts.emplace_back();
    parts.back().findings_.push_back(finding);
    parts.back().tracebacks_ = finding.traceback;
    parts.back().now_s_ = finding.at_s;
  }
  return parts;
}

bool OutputReader::read_line(OutputStream stream, std::string_view line) {
  StreamState& state = streams_.at(static_cast<std::size_t>(stream));
  lower_.resize(line.size());
  std::ranges::transform(line, lower_.begin(), [](char c) {
    return c >= 'A' && c <= 'Z' ? static_cast<char>(c + 32) : c;
  });
  const std::size_t bar = progress_bar_length(line);
  if (bar > 0) losses_.read(line, std::string_view(lower_).substr(0, bar), origin_);
  line.remove_prefix(bar);
  const bool from_excepthook = strip_rank_prefix(line);
  if (line.find_first_not_of(" \t") == npos) return false;
  const std::string_view lower = std::string_view(lower_).substr(lower_.size() - line.size());

  if (!failed_local_rank_) failed_local_rank_ = rank_that_launcher_blames(line);
  std::rotate(state.recent.begin(), state.recent.begin() + 1, state.recent.end());
  state.recent.back().text.assign(line.substr(0, kRecentLineBytes));
  state.recent.back().origin = origin_;
  if (follow_traceback(state, line, from_excepthook)) return false;

  const bool raised = names_exception(line) || (state.in_traceback && !line.starts_with('['));
  const bool ends_traceback = raised && std::exchange(state.in_traceback, false);
  const bool refines = state.refinable_lines > 0 && !line.starts_with('[');
  state.refinable_lines = refines ? state.refinable_lines - 1 : 0;
  if (raised && std::exchange(state.ignored, false)) return false;

  const Signature* signature = match_signature(lower);
  const auto found = [&](Clue clue, const Signature* row) {
    add({clue, row, quotable(line), now_s_, stream, tracebacks_, ends_traceback,
         AfterError::nothing, origin_, row != nullptr ? read_details(lower) : LineDetails(),
         ends_traceback ? state.user_frame : ""});
    return false;
  };
  if (signature != nullptr && signature->clue != Clue::harmless) {
    if (raised && is_one_of(signature->clue, kOfCollectives) && signature->clue != Clue::mismatch &&
        is_foreign_exception(lower))
      return found(Clue::vague_crash, nullptr);
    if (raised && signature->clue == Clue::oom_retried)
      signature = match_signature("out of memory");
    // The general exception just before was only the first line of this message.
    if (refines && !findings_.empty() && findings_.back().signature == nullptr)
      findings_.pop_back();
    return found(signature->clue, signature);
  }
  if (raised) {
    if (lower.find("runtimeerror") != npos || lower.starts_with("torch."))
      state.refinable_lines = 3;
    const bool diverged = signature == nullptr && read_loss(lower) == LoggedValue::not_finite;
    return found(diverged ? Clue::diverged : Clue::exception, nullptr);
  }
  if (signature != nullptr) return false;
  const LoggedValue loss = losses_.read(line, lower, origin_);
  note_sequel(stream, lower);
  return loss == LoggedValue::finite || loss == LoggedValue::zero || counts_steps(lower);
}

/// True for the lines around an exception, whose quoted source code proves nothing.
bool OutputReader::follow_traceback(StreamState& state, std::string_view line,
                                    bool from_excepthook) {
  if (line.ends_with("Traceback (most recent call last):")) {
    const bool continues = std::exchange(state.chained, false) || line.starts_with("Original");
    if (!continues && !state.ignored) ++tracebacks_;
    uncaught_ = uncaught_ || from_excepthook;
    state.in_traceback = true;
    state.user_frame.clear();
  } else if (line.starts_with("During handling of the above exception") ||
             line.starts_with("The above exception was the direct cause")) {
    state.chained = true;
  } else if (line.starts_with("Exception ignored") || line.starts_with("Error in atexit") ||
             line.starts_with("--- Logging error")) {
    state.ignored = true;
  } else {
    if (state.in_traceback && line.starts_with("  ")) {
      if (is_user_frame(line)) state.user_frame.assign(line.substr(2, kRecentLineBytes));
      return true;
    }
    // Only its exception, "module.Name: text", or another thread's log line belongs to it.
    const bool exception = line.substr(leading_name(line).size()).starts_with(':');
    if (!exception && !line.starts_with('[')) state.in_traceback = false;
    return false;
  }
  return true;
}

void OutputReader::note_sequel(OutputStream stream, std::string_view lower) {
  const auto is_open = [&](const Finding& finding) {
    return finding.stream == stream && finding.after_error == AfterError::nothing &&
           is_one_of(finding.clue, {Clue::oom, Clue::oom_retried, Clue::diverged, Clue::exception,
                                    Clue::vague_crash}) &&
           (!finding.ends_traceback || now_s_ > finding.at_s + kOneMessageS);
  };
  if (uncaught_ || lower.starts_with("  ") || std::ranges::none_of(findings_, is_open)) return;
  const bool dying = has_any(lower, {"fatal", "signal", "segmentation", "abort", "terminat",
                                     "exiting", "shutting down", "backtrace", "stack trace"});
  if (!dying && has_any(lower, {"warn", "fail", "error"})) return;  // More of the same trouble.
  for (Finding& finding : findings_) {
    if (is_open(finding)) finding.after_error = dying ? AfterError::dying : AfterError::continued;
  }
  std::erase_if(findings_, [](const Finding& finding) {
    return finding.clue == Clue::oom_retried && finding.after_error == AfterError::continued;
  });
}

void OutputReader::add(Finding finding) {
  // A rank that went on from an error and into a collective had got over it. A lack of memory may
  // yet be why the library fails, but not why a peer is missing.
  const bool victim = is_one_of(finding.clue, {Clue::peer_lost, Clue::waited});
  std::erase_if(findings_, [&](const Finding& old) {
    return old.clue == Clue::oom_retried ||
           (old.after_error == AfterError::continued &&
            (old.clue == Clue::oom ? victim : is_one_of(finding.clue, kOfCollectives)));
  });
  // Of a known error a few wordings are worth quoting, since the last often holds the detail.
  int alike = 0;
  for (Finding& old : findings_) {
    if (old.signature != finding.signature || old.clue != finding.clue) continue;
    old.after_error = AfterError::nothing;  // It has come back.
    alike += old.traceback == tracebacks_ ? 1 : 0;
  }
  if (alike >= 3) {
    const auto last =
        std::ranges::find_if(findings_ | std::views::reverse, [&](const Finding& old) {
          return old.signature == finding.signature && old.clue == finding.clue;
        });
    findings_.erase(std::prev(last.base()));
  }
  if (findings_.size() == kMaxFindings) findings_.erase(findings_.begin() + kMaxFindings / 2);
  findings_.push_back(std::move(finding));
}

const Finding* OutputReader::first(Clue clue) const {
  const auto found = std::ranges::find(findings_, clue, &Finding::clue);
  return found == findings_.end() ? nullptr : &*found;
}

const Finding* OutputReader::root_finding() const {
  const auto earliest = [&](std::initializer_list<Clue> clues, int traceback) -> const Finding* {
    const auto found = std::ranges::find_if(findings_, [&](const Finding& finding) {
      return finding.traceback >= traceback && is_one_of(finding.clue, clues);
    });
    return found == findings_.end() ? nullptr : &*found;
  };
  // The table puts the more specific of two messages first.
  const auto most_specific = [&](Clue clue) {
    const Finding* best = nullptr;
    for (const Finding& finding : findings_) {
      if (finding.clue != clue || finding.signature == nullptr) continue;
      if (best == nullptr || finding.signature < best->signature) best = &finding;
    }
    return best;
  };
  if (const Finding* fault = most_specific(Clue::hardware_fault)) return fault;
  // A kernel that gives up waiting, or that a watchdog aborts, ends in a fault.
  if (const Finding* fault = first(Clue::device_fault)) {
    const Finding* waited = first(Clue::waited);
    return waited != nullptr && waited < fault ? waited : most_specific(Clue::device_fault);
  }
  if (const Finding* last = earliest({Clue::oom, Clue::diverged}, tracebacks_)) return last;
  // An exception of the program's own shows that it had got over what came before, unless the
  // collective library had failed by then.
  const Finding* own = earliest({Clue::exception}, tracebacks_);
  const Finding* comm = earliest(kOfCollectives, 0);
  if (own != nullptr && (comm == nullptr || own < comm)) return own;
  for (const Finding* finding :
       {earliest({Clue::oom, Clue::diverged}, 0), first(Clue::mismatch),
        most_specific(Clue::comm_own), first(Clue::link_down), first(Clue::comm_link),
        first(Clue::hung), earliest({Clue::peer_lost, Clue::waited}, 0),
        most_specific(Clue::exception), comm, first(Clue::exception), first(Clue::vague_crash),
        first(Clue::oom_retried)}) {
    if (finding != nullptr) return finding;
  }
  return first(Clue::alerted);
}

std::vector<std::string> OutputReader::last_lines() const {
  std::vector<std::string> lines;
  for (const RecentLine& line :
       streams_.at(streams_[1].recent.back().text.empty() ? 0 : 1).recent) {
    if (!line.text.empty()) lines.push_back(line.origin.cite(quotable(line.text)));
  }
  return lines;
}

}  // namespace parorch
