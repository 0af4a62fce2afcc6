#include "common/base/terminal.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "common/base/json.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::vector<std::size_t> column_widths(const Rows& rows, std::size_t columns) {
  std::vector<std::size_t> widths(columns);
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], text_width(row[i]));
  }
  return widths;
}

/// The widest column of words gives way until the table fits.
std::vector<std::size_t> fitted_widths(const Rows& rows, std::string_view alignment) {
  constexpr std::size_t kNarrowest = 8;
  std::vector<std::size_t> widths = column_widths(rows, alignment.size());
  for (std::size_t& width : widths) width = std::min(width, kTerminalWidth);
  while (std::accumulate(widths.begin(), widths.end(), 2 * widths.size()) > kTerminalWidth) {
    std::size_t* widest = nullptr;
    for (std::size_t i = 0; i < widths.size(); ++i) {
      if (alignment[i] == 'l' && widths[i] > (widest == nullptr ? kNarrowest : *widest))
        widest = &widths[i];
    }
    if (widest == nullptr) break;
    --*widest;
  }
  return widths;
}

/// Broken at spaces, and a name that is still too long before an underscore.
std::vector<std::string> cell_lines(const std::string& text, std::size_t width) {
  if (text_width(text) <= width) return {text};
  std::vector<std::string> lines;
  for (std::string line : wrapped(text, width - 1)) {
    while (text_width(line) >= width) {
      const std::size_t cut = line.rfind('_', width - 1);
      if (cut == std::string::npos || cut == 0) break;
      lines.push_back(line.substr(0, cut));
      line.erase(0, cut);
    }
    lines.push_back(std::move(line));
  }
  for (std::size_t i = 1; i < lines.size(); ++i) lines[i].insert(0, " ");
  return lines;
}

}  // namespace

std::size_t text_width(std::string_view text) {
  return static_cast<std::size_t>(
      std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0U) != 0x80U; }));
}

std::string printable(std::string text) {
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool is_c1 = byte == 0xc2 && (static_cast<unsigned char>(text[i + 1]) & 0xe0U) == 0x80U;
    if (byte < 0x20 || byte == 0x7f || is_c1) text.replace(i, is_c1 ? 2 : 1, " ");
  }
  return text;
}

std::string quotable(std::string_view text, std::size_t max_bytes) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\n")));
  text = text.substr(0, text.find_last_not_of(" \t\n") + 1);
  std::string line = printable(std::string(text.substr(0, max_bytes)));
  if (text.size() > max_bytes) line += "...";
  if (std::ranges::all_of(line, [](unsigned char byte) { return byte < 0x80; })) return line;
  return Json::parse(Json(line).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string shortened(std::string text, std::size_t width) {
  if (text_width(text) <= width) return text;
  text.resize(std::min(text.size(), 4 * width));
  while (text_width(text) >= width) text.pop_back();
  return text + "…";
}

std::vector<std::string> wrapped(const std::string& text, std::size_t width) {
  std::vector<std::string> lines;
  for (const std::string& word : split(text, ' ')) {
    if (!lines.empty() && text_width(lines.back()) + 1 + text_width(word) <= width) {
      lines.back() += " " + word;
    } else {
      lines.push_back(word);
    }
  }
  return lines;
}

std::string paragraph(const std::string& text, const std::string& lead, std::size_t hang) {
  const std::string indent(text_width(lead) + hang, ' ');
  std::string lines;
  for (const std::string& line : wrapped(printable(text), kTerminalWidth - indent.size()))
    lines += (lines.empty() ? lead : indent) + line + "\n";
  return lines;
}

std::string format_columns(const Rows& rows, std::string_view alignment) {
  const std::vector<std::size_t> fitted = fitted_widths(rows, alignment);
  Rows lines;
  for (const auto& row : rows) {
    const std::size_t first = lines.size();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::vector<std::string> parts = cell_lines(row[i], fitted[i]);
      lines.resize(std::max(lines.size(), first + parts.size()),
                   std::vector<std::string>(row.size()));
      for (std::size_t k = 0; k < parts.size(); ++k) lines[first + k][i] = parts[k];
    }
  }
  const std::vector<std::size_t> widths = column_widths(lines, alignment.size());
  std::string text;
  for (const auto& row : lines) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::size_t gap = widths[i] - text_width(row[i]);
      const std::size_t before = alignment[i] == 'r' ? gap : 0;
      text.append(2 + before, ' ').append(row[i]).append(gap - before, ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace parorch
