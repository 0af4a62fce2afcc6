#include "orchestrator/compare/table_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <span>
#include <utility>

#include "common/base/parse_number.hpp"
#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/classify/lines.hpp"

namespace parorch::compare {
namespace {

using Texts = std::vector<std::string>;

enum class Kind : std::uint8_t { word, time, percent, count, size };

struct Cell {
  Kind kind = Kind::word;
  double value = 0;
  std::string text;
};
using Cells = std::vector<Cell>;

struct Column {
  Kind kind = Kind::word;
  bool device = false;
  std::optional<double> RowTimes::*member = nullptr;
};

struct Layout {
  std::vector<Column> columns;
  bool more = false;  ///< Columns of text follow: shapes, FLOPs, source lines.
};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

/// With one kind of space, and without the rules that Markdown and spreadsheets put between cells.
std::string plain(std::string_view line) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 14> kChanges = {
      {{"\t", " "},
       {"|", " "},
       {"\"", " "},
       {"`", " "},
       {"&lt;", "<"},
       {"&gt;", ">"},
       {";", " "},
       {"\u00a0", " "},
       {"\u202f", " "},
       {"\u2502", " "},
       {"\u00b5", "u"},
       {"\u03bc", "u"},
       {"\u2212", "-"},
       {"\u2026", "..."}}};
  std::string text;
  while (!line.empty()) {
    const auto* change =
        std::ranges::find_if(kChanges, [&](auto& pair) { return line.starts_with(pair.first); });
    const bool changed = change != kChanges.end();
    std::string_view part = changed ? change->second : line.substr(0, 1);
    if (part == std::string_view("\0", 1)) part = " ";
    if (part != " " || !(text.empty() || text.ends_with(' '))) text += part;
    line.remove_prefix(changed ? change->first.size() : 1);
  }
  return text;
}

Texts words_in(std::string_view line) {
  Texts words;
  for (std::size_t start = 0; start < line.size();) {
    const std::size_t end = std::min(line.find(' ', start), line.size());
    if (end > start) words.emplace_back(line.substr(start, end - start));
    start = end + 1;
  }
  return words;
}

Cell read_cell(const std::string& word) {
  const std::size_t end = std::min(word.find_first_not_of("-0123456789.,"), word.size());
  std::string digits = word.substr(0, end);
  const std::string unit = lower_case(word.substr(end));
  // PyTorch gives decimals to all but counts, so a last comma before a unit is a decimal mark.
  if (const std::size_t mark = digits.find_last_of(".,"); !unit.empty() && mark != digits.npos) {
    const std::string decimals = digits.substr(mark + 1);
    digits.resize(mark);
    std::erase(digits, '.');
    digits += "." + decimals;
  }
  std::erase(digits, ',');
  const std::optional<double> number = parse_number<double>(digits);
  const double value = number.value_or(0);
  if (word == "NaN" || word.ends_with("nan%") || word.ends_with("inf%"))
    return {Kind::percent, 0, word};
  if (!number || std::abs(value) > 1e15) return {.text = word};
  if (unit.empty()) return {Kind::count, value, word};
  if (unit == "%") return {Kind::percent, value, word};
  constexpr std::array<std::pair<std::string_view, double>, 4> kMs = {
      {{"ns", 1e-6}, {"us", 1e-3}, {"ms", 1}, {"s", 1e3}}};
  for (const auto& [name, ms] : kMs) {
    if (unit == name) return {Kind::time, value * ms, word};
  }
  const bool size = unit.size() <= 3 && unit.ends_with('b');
  return {size ? Kind::size : Kind::word, 0, word};
}

Cells cells_in(std::string_view line) {
  Cells cells;
  for (const std::string& word : words_in(line)) {
    if (!cells.empty() && cells.back().kind == Kind::count && !is_digit(word.front())) {
      Cell with_unit = read_cell(cells.back().text + word);
      if (with_unit.kind != Kind::word && with_unit.kind != Kind::count) {
        cells.back() = std::move(with_unit);
        continue;
      }
    }
    cells.push_back(read_cell(word));
  }
  return cells;
}

bool is_device_word(std::string_view lower) {
  constexpr std::array<std::string_view, 9> kWords = {"cuda", "gpu", "xpu",  "hip",   "mtia",
                                                      "npu",  "hpu", "musa", "device"};
  return std::ranges::count(kWords, lower) > 0;
}

/// The headings after "Name", in lower case. With collapsed spaces only the longest match tells
/// where one ends. "@" is the CPU or the device.
Layout layout_of(std::span<const std::string> words) {
  static const std::vector<std::pair<Texts, Column>> headings = {
      {{"self", "@", "total", "%"}, {Kind::percent, false, &RowTimes::self_percent}},
      {{"self", "@", "time", "total"}, {Kind::time, false, &RowTimes::self_ms}},
      {{"self", "@", "total"}, {Kind::time, false, &RowTimes::self_ms}},
      {{"self", "@", "time"}, {Kind::time, false, &RowTimes::self_ms}},
      {{"self", "@", "%"}, {Kind::percent, false, &RowTimes::self_percent}},
      {{"self", "@", "mem"}, {Kind::size}},
      {{"self", "@"}, {Kind::time, false, &RowTimes::self_ms}},
      {{"@", "total", "%"}, {Kind::percent}},
      {{"@", "time", "avg"}, {Kind::time, false, &RowTimes::average_ms}},
      {{"@", "time", "total"}, {Kind::time, false, &RowTimes::total_ms}},
      {{"@", "total"}, {Kind::time, false, &RowTimes::total_ms}},
      {{"@", "time"}, {Kind::time, false, &RowTimes::average_ms}},
      {{"@", "mem"}, {Kind::size}},
      {{"#", "of", "calls"}, {Kind::count}},
      {{"number", "of", "calls"}, {Kind::count}},
      {{"#", "calls"}, {Kind::count}},
      {{"calls"}, {Kind::count}},
      {{"overload", "name"}, {Kind::word}}};
  const auto fits = [](const std::string& wanted, const std::string& word) {
    return wanted == "@" ? word == "cpu" || is_device_word(word) : wanted == word;
  };
  Layout layout;
  while (!words.empty()) {
    const auto heading = std::ranges::find_if(headings, [&](const auto& known) {
      return std::ranges::mismatch(known.first, words, fits).in1 == known.first.end();
    });
    if (heading == headings.end()) break;
    Column column = heading->second;
    column.device = std::ranges::any_of(words.first(heading->first.size()), is_device_word);
    if (column.kind != Kind::word) layout.columns.push_back(column);
    words = words.subspan(heading->first.size());
  }
  layout.more = !words.empty();
  // Calls are the last number, so a heading before them was not understood.
  if (std::ranges::count(words, "calls") > 0) layout.columns.clear();
  return layout;
}

/// For rows whose headings were not pasted, longest first.
const std::vector<Layout>& usual_layouts() {
  static const std::vector<Layout> layouts = [] {
    const std::string cpu = "self cpu % self cpu cpu total % cpu total cpu time avg ";
    const std::string gpu = cpu + "self gpu self gpu % gpu total gpu time avg ";
    const std::string memory = "cpu mem self cpu mem ";
    std::vector<Layout> all;
    for (const std::string& text : {gpu + memory + memory, gpu + memory, gpu, cpu + memory, cpu})
      all.push_back(layout_of(words_in(text + "calls shapes")));
    return all;
  }();
  return layouts;
}

/// PyTorch prints a bare 0 for some shares, and a spreadsheet for any zero.
bool fits_column(const Cell& cell, const Column& column) {
  return cell.kind == column.kind || (cell.kind == Kind::count && cell.value == 0);
}

std::optional<TableRow> row_of(const Cells& cells, const Layout& layout) {
  const std::size_t width = layout.columns.size();
  for (std::size_t first = 1; width > 0 && first + width <= cells.size(); ++first) {
    const auto values = std::span(cells).subspan(first, width);
    const Kind before = cells[first - 1].kind;
    if ((before != Kind::word && before != Kind::count) ||
        (!layout.more && first + width < cells.size()) ||
        !std::ranges::equal(values, layout.columns, fits_column))
      continue;
    TableRow row;
    for (std::size_t i = 0; i < first; ++i) row.name += (i > 0 ? " " : "") + cells[i].text;
    for (std::size_t i = 0; i < width; ++i) {
      const Column& column = layout.columns[i];
      // A thread's children can outlast it, which PyTorch prints as negative time.
      const double value = std::max(values[i].value, 0.0);
      if (column.kind == Kind::count) row.calls = value;
      RowTimes& times = column.device ? row.device : row.host;
      if (column.member != nullptr) times.*column.member = value;
    }
    return row;
  }
  return std::nullopt;
}

/// Takes a logger's `prefix` off a line. Its numbers may differ, unless it has only one: a rank.
/// False for a line of another rank.
bool strip_prefix(std::string_view& line, std::string_view prefix) {
  std::string_view rest = line;
  int numbers = 0;
  bool same = true;
  const auto take = [](std::string_view& text) {
    const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
    const std::string_view part = text.substr(0, std::max<std::size_t>(digits, 1));
    text.remove_prefix(part.size());
    return part;
  };
  while (!prefix.empty()) {
    if (rest.empty()) return true;
    const std::string_view wanted = take(prefix);
    const std::string_view found = take(rest);
    const bool number = is_digit(wanted.front()) && is_digit(found.front());
    if (!number && wanted != found) return true;
    numbers += number ? 1 : 0;
    same = same && wanted == found;
  }
  line = rest;
  return same || numbers > 1;
}

class Reader {
 public:
  void read(std::string_view raw) {
    const std::string text = plain(raw);
    std::string_view line = text;
    if (!strip_prefix(line, prefix_)) {
      several_ = true;
    } else if (!ended_ && !read_headings(line) && !read_total(line)) {
      read_row(line);
    }
  }

  Table finish() {
    drop_pending();
    if (guessed_) {
      table_.notes.emplace_back("no headings fit its rows, so PyTorch's usual columns are assumed");
    }
    if (unread_ > 0) {
      table_.notes.push_back(fmt::format(
          "{} of its rows cannot be read and are left out, the first: {}", unread_, first_unread_));
    }
    if (several_ || ended_) {
      table_.notes.emplace_back(
          "it holds several tables, and only the first is read; to compare ranks, give a folder "
          "with a file for each");
    }
    return std::move(table_);
  }

 private:
  bool read_headings(std::string_view line) {
    const std::string lower = lower_case(line);
    const std::size_t name = lower.find("name ");
    if (name == lower.npos) return false;
    Layout layout = layout_of(words_in(std::string_view(lower).substr(name + 5)));
    if (std::ranges::count(layout.columns, Kind::time, &Column::kind) == 0) return false;
    ended_ = closed_;
    if (ended_) return true;
    layout_ = std::move(layout);
    if (prefix_.empty()) prefix_ = line.substr(0, name);
    if (prefix_.ends_with(' ')) prefix_.pop_back();
    return true;
  }

  bool read_total(std::string_view line) {
    const Cells cells = cells_in(lower_case(line));
    for (std::size_t i = 3; i < cells.size(); ++i) {
      if (cells[i].kind != Kind::time || cells[i].value < 0 || cells[i - 1].text != "total:" ||
          cells[i - 2].text != "time")
        continue;
      drop_pending();
      const bool of_device = is_device_word(cells[i - 3].text);
      closed_ = !table_.rows.empty();
      ended_ = std::exchange(of_device ? has_device_total_ : has_host_total_, closed_);
      if (ended_) return true;
      (of_device ? table_.device_ms : table_.host_ms) = cells[i].value;
      table_.totals_apart = table_.totals_apart || !closed_ || text_since_row_;
      return true;
    }
    return false;
  }

  void read_row(std::string_view line) {
    constexpr std::size_t kLongestRow = 1 << 13;
    if (line.find("-----") != line.npos && !table_.rows.empty()) {
      drop_pending();
      closed_ = true;
    }
    const Cells cells = cells_in(line);
    if (cells.empty()) return;
    if (add_row(cells)) return drop_pending();
    text_since_row_ = text_since_row_ || line.find("-----") == line.npos;
    // A terminal or a mail may have broken the row.
    const bool continues = cells.front().kind != Kind::word && !pending_.empty();
    if (!continues || pending_.size() > kLongestRow) drop_pending();
    pending_.append(" ").append(line);
    if (continues && add_row(cells_in(pending_))) pending_.clear();
  }

  bool add_row(const Cells& cells) {
    std::optional<TableRow> row = row_of(cells, layout_);
    if (!row && (table_.rows.empty() || guessed_)) {
      for (const Layout& usual : usual_layouts()) {
        if (!row) row = row_of(cells, usual);
      }
      guessed_ = guessed_ || row.has_value();
    }
    if (!row) return false;
    ended_ = has_host_total_ || has_device_total_;
    if (ended_) return true;
    table_.rows.push_back(std::move(*row));
    closed_ = text_since_row_ = false;
    return true;
  }

  void drop_pending() {
    const bool was_row = std::ranges::count_if(cells_in(pending_), [](const Cell& cell) {
                           return cell.kind == Kind::time || cell.kind == Kind::percent;
                         }) > 1;
    const bool in_table = !closed_ && (!layout_.columns.empty() || guessed_);
    if (was_row && in_table && unread_++ == 0) first_unread_ = quotable(pending_, 60);
    pending_.clear();
  }

  Table table_;
  Layout layout_;
  std::string prefix_;
  std::string pending_;
  std::string first_unread_;
  int unread_ = 0;
  bool guessed_ = false;
  bool closed_ = false;          ///< A rule or a total has followed the last row.
  bool ended_ = false;           ///< And then another table's headings, rows or totals.
  bool has_host_total_ = false;  ///< Below the rows, and likewise the next.
  bool has_device_total_ = false;
  bool text_since_row_ = false;
  bool several_ = false;
};

}  // namespace

Table parse_table(std::string_view text) {
  Reader reader;
  // A notebook shows a table that was not printed as one string, with its line ends escaped.
  const LineSplitter::Sink sink = [&](std::string_view line) { reader.read(line); };
  LineSplitter splitter;
  for (std::size_t end = 0; (end = text.find("\\n")) != text.npos; text.remove_prefix(end + 2)) {
    splitter.feed(text.substr(0, end), sink);
    splitter.flush(sink);
  }
  splitter.feed(text, sink);
  splitter.flush(sink);
  return reader.finish();
}

}  // namespace parorch::compare
