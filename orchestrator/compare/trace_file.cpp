#include "orchestrator/compare/trace_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "common/base/error.hpp"
#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"
#include "common/base/text_file.hpp"
#include "common/base/words.hpp"

namespace parorch::compare {
namespace {

/// PyTorch prints names and rates into a trace unchecked, which JSON does not allow.
void make_valid(std::string& block) {
  const std::string_view text = block;
  for (std::size_t i = 0; i < block.size(); ++i) {
    const auto code = static_cast<unsigned char>(block[i]);
    if (code >= 0x80) {
      const std::size_t size = utf8_character_bytes(text.substr(i));
      if (size == 0) block[i] = '?';
      i += std::max<std::size_t>(size, 1) - 1;
    } else if (code < ' ' && code != '\n') {
      block[i] = ' ';
    } else if (code == ':' && i > 0 && block[i - 1] == '"') {
      const std::size_t value = std::min(text.find_first_not_of(" -", i + 1), text.size());
      if (block[value] < 'I') continue;
      for (const std::string_view word : {"Infinity", "inf", "NaN", "nan", "N/A"}) {
        if (!text.substr(value).starts_with(word)) continue;
        std::fill_n(&block[value], word.size(), ' ');
        block[value] = '0';
      }
    }
  }
}

/// The file's bytes for the JSON parser.
class Bytes {
 public:
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  struct Blocks {
    InputFile& file;
    std::string current;
    std::string tail;
  };

  Bytes() = default;
  explicit Bytes(Blocks& blocks) : blocks_(&blocks) { refill(); }

  char operator*() const { return *next_; }
  Bytes& operator++() {
    if (++next_ == end_) refill();
    return *this;
  }
  bool operator==(const Bytes& other) const { return next_ == other.next_; }

 private:
  void refill() {
    // Blocks end at a comma, so that none cuts a word or a character.
    std::string& block = blocks_->current = std::move(blocks_->tail);
    const std::string more = blocks_->file.next_block();
    const std::size_t comma = more.rfind(',');
    const std::size_t cut = comma == more.npos ? more.size() : comma + 1;
    block.append(more, 0, cut);
    blocks_->tail = more.substr(cut);
    make_valid(block);
    next_ = block.empty() ? nullptr : block.data();
    end_ = block.data() + block.size();
  }

  Blocks* blocks_ = nullptr;
  const char* next_ = nullptr;
  const char* end_ = nullptr;
};

/// The handler of nlohmann's SAX parser.
class Collector {
 public:
  explicit Collector(Trace& trace) : trace_(trace) { intern(""); }

  static bool null() { return true; }
  static bool boolean(bool /*value*/) { return true; }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return true; }
  bool number_integer(std::int64_t value) { return number(static_cast<double>(value)); }
  bool number_unsigned(std::uint64_t value) { return number(static_cast<double>(value)); }
  bool number_float(double value, const std::string& /*text*/) { return number(value); }
  bool start_object(std::size_t /*size*/) { return open(false); }
  bool start_array(std::size_t /*size*/) { return open(true); }
  bool end_array() { return close(); }
  bool end_object() {
    if (level() == 1) keep_event();
    return close();
  }

  bool key(std::string& name) {
    key_.swap(name);
    return true;
  }

  bool string(std::string& text) {
    const std::string_view key = key_;
    if (level() < 0) {
      remember(text);
    } else if (level() == 1 && (key == "ts" || key == "dur")) {
      number(leading_number<double>(text, NAN));
    } else if (level() == 1) {
      if (key == "name") name_.swap(text);
      if (key == "cat") category_.swap(text);
      if (key == "ph") complete_ = text == "X";
      if (key == "ph") begins_ = text == "B";
      if (key == "pid") event_.process = intern(text);
      if (key == "tid") event_.thread = intern(text);
    } else if (level() == 2 && key == "Collective name") {
      event_.collective = intern(text);
    }
    return true;
  }

  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const nlohmann::json::exception& error) {
    const std::string_view text = error.what();
    throw InputError(quotable(text.substr(text.find("] ") + 2), 200));
  }

 private:
  struct Open {
    std::string path;
    int elements = -1;  ///< So far, in an array.
  };

  /// 0 in the array of events, 1 in an event, 2 in its arguments; negative elsewhere.
  [[nodiscard]] int level() const { return events_depth_ < 0 ? -1 : depth_ - events_depth_; }

  std::string next_path() {
    if (open_.empty()) return "";
    Open& parent = open_.back();
    const std::string last = parent.elements < 0 ? key_ : std::to_string(parent.elements++);
    return parent.path.empty() ? last : parent.path + "." + last;
  }

  bool open(bool array) {
    constexpr int kDeepest = 64;
    if (++depth_ > kDeepest) throw InputError("it is nested too deeply");
    if (level() == 1) {
      event_ = {};
      start_us_ = duration_us_ = NAN;
      complete_ = begins_ = false;
      name_.clear();
      category_.clear();
    } else if (level() < 0) {
      open_.push_back({next_path(), array ? 0 : -1});
      if (array && (depth_ == 1 || open_.back().path == "traceEvents")) events_depth_ = depth_;
    }
    return true;
  }

  bool close() {
    if (level() <= 0) {
      events_depth_ = -1;
      open_.pop_back();
    }
    --depth_;
    return true;
  }

  void remember(const std::string& value) {
    constexpr std::size_t kMostValues = 10'000;
    const std::string path = next_path();
    if (depth_ <= 3 && trace_.about.size() < kMostValues) trace_.about[path] = value;
  }

  bool number(double value) {
    const std::string_view key = key_;
    if (level() < 0) {
      remember(fmt::format("{}", value));
    } else if (level() == 1) {
      if (key == "ts") start_us_ = value;
      if (key == "dur") duration_us_ = value;
      if (key == "pid") event_.process = intern(value);
      if (key == "tid") event_.thread = intern(value);
    } else if (level() == 2 && std::abs(value) < 1e18) {
      if (key == "External id" || key == "external id") event_.link = std::llround(value);
      if (key == "In msg nelems") event_.elements = static_cast<float>(value);
    }
    return true;
  }

  std::uint32_t intern(const std::string& word) {
    if (const auto known = places_.find(word); known != places_.end()) return known->second;
    const auto place = static_cast<std::uint32_t>(trace_.words.size());
    return places_[trace_.words.emplace_back(word)] = place;
  }

  std::uint32_t intern(double id) {
    const auto [known, is_new] = id_places_.try_emplace(id);
    if (is_new) known->second = intern(fmt::format("{}", id));
    return known->second;
  }

  /// By Kineto's present categories, its earlier ones, and ours.
  std::optional<EventKind> kind() {
    const std::string lower = lower_case(category_);
    const std::string_view name = lower;
    if (name == "cpu_op" || name == "operator") return EventKind::operation;
    if (name == "kernel" || name.ends_with("memcpy") || name.ends_with("memset"))
      return EventKind::kernel;
    if (name.ends_with("runtime") || name.ends_with("_driver")) return EventKind::runtime;
    if (name == "user_annotation") return EventKind::label;
    if (name.empty() && trace_.words[event_.process] != "CUDA functions")
      return EventKind::operation;
    const auto* ours = std::ranges::find(kCategoryNames, name);
    if (ours == kCategoryNames.end()) {
      const bool spans_others = name == "python_function" || name == "trace" ||
                                name == "gpu_user_annotation" || name == "overhead" ||
                                name.starts_with("cuda_");
      if (!spans_others && trace_.unknown_events++ == 0) trace_.unknown_category = category_;
      return std::nullopt;
    }
    event_.category = static_cast<Category>(ours - kCategoryNames.begin());
    return EventKind::kernel;
  }

  void keep_event() {
    const bool timed = std::abs(start_us_) < 1e19 && duration_us_ >= 0 && duration_us_ < 1e15;
    const std::optional<EventKind> found = complete_ && timed ? kind() : std::nullopt;
    if ((complete_ && !timed) || begins_) ++trace_.untimed_events;
    if (!found) return;
    if (!origin_us_) origin_us_ = start_us_;
    trace_.origin_ms = *origin_us_ / 1e3;
    event_.kind = *found;
    event_.name = intern(name_);
    event_.start_ms = (start_us_ - *origin_us_) / 1e3;
    event_.end_ms = event_.start_ms + duration_us_ / 1e3;
    (found == EventKind::kernel ? trace_.kernels : trace_.host).push_back(event_);
  }

  Trace& trace_;
  std::unordered_map<std::string_view, std::uint32_t> places_;
  std::unordered_map<double, std::uint32_t> id_places_;
  std::vector<Open> open_;  ///< Outside the events.
  int depth_ = 0;
  int events_depth_ = -1;
  std::optional<double> origin_us_;
  std::string key_;

  Event event_;
  std::string name_;
  std::string category_;
  double start_us_ = NAN;
  double duration_us_ = NAN;
  bool complete_ = false;
  bool begins_ = false;
};

}  // namespace

Trace read_trace(InputFile& file) {
  Trace trace;
  Collector collector(trace);
  Bytes::Blocks blocks{file};
  try {
    nlohmann::json::sax_parse(Bytes(blocks), Bytes(), &collector,
                              nlohmann::json::input_format_t::json, true, true);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} is not a complete Chrome trace: {}. Export or copy it again",
                                 file.path().string(), error.what()));
  }
  if (trace.kernels.empty() && trace.host.empty()) {
    throw InputError(fmt::format(
        "{} holds no operators or kernels; check that the profiler's schedule had active steps",
        file.path().string()));
  }
  return trace;
}

}  // namespace parorch::compare
