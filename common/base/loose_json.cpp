#include "common/base/loose_json.hpp"

#include <algorithm>
#include <array>
#include <cctype>

namespace parorch {
namespace {

constexpr std::string_view kSpaces = " \t\n";
/// What a word processor makes of a double quote. Either may open or close.
constexpr std::array<std::string_view, 2> kCurledQuotes = {"\u201c", "\u201d"};

bool is_word_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '-' ||
         letter == '.' || letter == '$';
}

class Respeller {
 public:
  Respeller(std::string_view text, PythonNumbers numbers) : rest_(text), numbers_(numbers) {
    json_.reserve(text.size());
  }

  std::string run() {
    while (!rest_.empty()) {
      if (pass_space() || pass_comment()) continue;
      const char first = rest_.front();
      if (comma_ != kNowhere && (first == ']' || first == '}')) json_[comma_] = ' ';
      // A comma trails only if a value came before it.
      const bool after_value = last_ != '[' && last_ != '{' && last_ != ',' && last_ != ':';
      comma_ = first == ',' && after_value ? json_.size() : kNowhere;
      last_ = first;
      if (pass_string()) continue;
      is_word_letter(first) ? pass_word() : copy(1);
    }
    return std::move(json_);
  }

 private:
  static constexpr std::size_t kNowhere = std::string::npos;

  bool take(std::string_view start) {
    const bool found = rest_.starts_with(start);
    if (found) rest_.remove_prefix(start.size());
    return found;
  }

  bool take_curled_quote() { return take(kCurledQuotes[0]) || take(kCurledQuotes[1]); }

  void copy(std::size_t count) {
    json_ += rest_.substr(0, count);
    rest_.remove_prefix(std::min(count, rest_.size()));
  }

  bool pass_space() {
    if (take("\r\n") || take("\r") || take("\n")) {
      json_ += '\n';
    } else if (take(" ") || take("\t") || take("\u00a0") || take("\u200b") || take("\x1a")) {
      json_ += ' ';
    } else {
      return false;
    }
    return true;
  }

  bool pass_comment() {
    std::size_t end = 0;
    if (rest_.starts_with("//") || rest_.starts_with('#')) {
      end = std::min(rest_.find_first_of("\r\n"), rest_.size());
    } else if (rest_.starts_with("/*")) {
      end = rest_.find("*/", 2);
      if (end == kNowhere) {
        copy(rest_.size());
        return true;
      }
      end += 2;
    }
    for (const char letter : rest_.substr(0, end)) json_ += letter == '\n' ? '\n' : ' ';
    rest_.remove_prefix(end);
    return end > 0;
  }

  bool pass_string() {
    const std::string_view quote = take("\"") ? "\"" : take("'") ? "'" : "";
    if (quote.empty() && !take_curled_quote()) return false;
    json_ += '"';
    while (!rest_.empty()) {
      if (quote.empty() ? take_curled_quote() : take(quote)) {
        json_ += '"';
        break;
      }
      if (take("\\'")) {
        json_ += '\'';
      } else if (take("\"")) {
        json_ += "\\\"";
      } else {
        copy(rest_.front() == '\\' ? 2 : 1);
      }
    }
    return true;
  }

  void pass_word() {
    const auto length = std::ranges::find_if_not(rest_, is_word_letter) - rest_.begin();
    const std::string word(rest_.substr(0, static_cast<std::size_t>(length)));
    rest_.remove_prefix(word.size());
    const std::size_t next = rest_.find_first_not_of(kSpaces);
    const bool is_key = next != kNowhere && rest_[next] == ':';
    const bool not_finite = word == "NaN" || word == "Infinity" || word == "-Infinity";
    if (is_key || (not_finite && numbers_ == PythonNumbers::strings)) {
      json_ += '"' + word + '"';
    } else if (not_finite || word == "None") {
      json_ += "null";
    } else {
      json_ += word == "True" ? "true" : word == "False" ? "false" : word;
    }
  }

  std::string_view rest_;
  PythonNumbers numbers_;
  std::string json_;
  std::size_t comma_ = kNowhere;  ///< In `json_`, while nothing has followed it.
  char last_ = '[';
};

}  // namespace

std::string plain_json(std::string_view text, PythonNumbers numbers) {
  return Respeller(text, numbers).run();
}

std::size_t line_of_mark(std::string_view json, std::string_view marks, std::size_t skipped) {
  std::size_t line = 1;
  bool in_string = false;
  for (std::size_t i = 0; i < json.size(); ++i) {
    if (json[i] == '\n') ++line;
    if (json[i] == '"') in_string = !in_string;
    if (in_string && json[i] == '\\') {
      ++i;
    } else if (!in_string && marks.find(json[i]) != marks.npos && skipped-- == 0) {
      break;
    }
  }
  return line;
}

}  // namespace parorch
