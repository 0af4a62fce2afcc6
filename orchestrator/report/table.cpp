#include "orchestrator/report/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "common/base/spelling.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch::report {
namespace {

using Words = std::vector<std::string>;

constexpr std::size_t kTerminalWidth = 100;

std::string paragraph(const std::string& text, const std::string& indent) {
  std::string lines;
  for (const std::string& line : wrapped(printable(text), kTerminalWidth - indent.size() - 2))
    lines += indent + (lines.empty() ? "" : "  ") + line + "\n";
  return lines;
}

/// The widest column of words gives way until the table fits.
std::vector<std::size_t> column_widths(const Table& table) {
  constexpr std::size_t kNarrowest = 16;
  std::vector<std::size_t> widths;
  for (std::size_t i = 0; i < table.columns.size(); ++i) {
    widths.push_back(text_width(table.columns[i]));
    for (const auto& row : table.rows) widths[i] = std::max(widths[i], text_width(row[i].text));
    widths[i] = std::min(widths[i], kTerminalWidth);
  }
  while (std::accumulate(widths.begin(), widths.end(), 2 * widths.size()) > kTerminalWidth) {
    std::size_t* widest = nullptr;
    for (std::size_t i = 0; i < widths.size(); ++i) {
      if (table.alignment[i] == 'l' && widths[i] > (widest == nullptr ? kNarrowest : *widest))
        widest = &widths[i];
    }
    if (widest == nullptr) break;
    --*widest;
  }
  return widths;
}

std::string markdown_escaped(const std::string& raw) {
  const std::string text = printable(raw);
  const auto is_letter = [&](std::size_t i) {
    return i < text.size() && std::isalnum(static_cast<unsigned char>(text[i])) != 0;
  };
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool emphasises = text[i] == '_' && !(i > 0 && is_letter(i - 1) && is_letter(i + 1));
    if (emphasises || std::string_view("\\`*[]<>|&~$#").find(text[i]) != std::string_view::npos)
      safe += '\\';
    safe += text[i];
  }
  return safe;
}

}  // namespace

Cell figure_cell(const std::optional<double>& value) { return {format_figure(value), value}; }

Cell percent_cell(const std::optional<double>& part) { return {format_percent(part), part}; }

Cell gigabytes_cell(const std::optional<double>& gigabytes) {
  return {format_gigabytes(gigabytes), gigabytes};
}

void Table::drop_empty_columns() {
  for (auto column = std::ssize(columns) - 1; column >= 0; --column) {
    const auto is_empty = [&](const std::vector<Cell>& row) {
      return row[column].text.empty() || row[column].text == "-";
    };
    if (!std::ranges::all_of(rows, is_empty)) continue;
    for (auto& row : rows) row.erase(row.begin() + column);
    columns.erase(columns.begin() + column);
    alignment.erase(column, 1);
  }
}

std::string terminal_text(const Table& table) {
  const std::vector<std::size_t> widths = column_widths(table);
  std::vector<Words> lines = {table.columns};
  for (const auto& row : table.rows) {
    const std::size_t first = lines.size();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string text = printable(row[i].text);
      const Words parts =
          text_width(text) <= widths[i] ? Words{text} : wrapped(text, widths[i] - 1);
      lines.resize(std::max(lines.size(), first + parts.size()), Words(row.size()));
      for (std::size_t k = 0; k < parts.size(); ++k)
        lines[first + k][i] = (k == 0 ? "" : " ") + parts[k];
    }
  }
  std::string text = paragraph(table.title, "") + paragraph(table.subtitle, "  ");
  if (!table.rows.empty()) text += format_columns(lines, table.alignment);
  for (const std::string& note : table.notes) text += paragraph(note, "  ");
  if (!table.command.empty()) text += "    " + printable(table.command) + "\n";
  return text;
}

std::string markdown_text(const Table& table) {
  std::string text = fmt::format("## {}\n\n", markdown_escaped(table.title));
  if (!table.subtitle.empty()) text += markdown_escaped(table.subtitle) + "\n\n";
  if (!table.rows.empty()) {
    text += "| " + joined(table.columns, " | ") + " |\n|";
    for (const char side : table.alignment) text += side == 'r' ? "--:|" : "---|";
    for (const auto& row : table.rows) {
      text += "\n|";
      for (const Cell& cell : row) text += " " + markdown_escaped(cell.text) + " |";
    }
    text += "\n\n";
  }
  for (const std::string& note : table.notes) text += "- " + markdown_escaped(note) + "\n";
  if (!table.notes.empty()) text += '\n';
  if (!table.command.empty()) text += "```sh\n" + printable(table.command) + "\n```\n\n";
  return text;
}

std::string printable(std::string text) {
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool is_c1 = byte == 0xc2 && (static_cast<unsigned char>(text[i + 1]) & 0xe0U) == 0x80U;
    if (byte < 0x20 || byte == 0x7f || is_c1) text.replace(i, is_c1 ? 2 : 1, " ");
  }
  return text;
}

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char letter : printable(text)) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      safe += letter;
    } else {
      safe += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return safe;
}

Words wrapped(const std::string& text, std::size_t width) {
  Words lines;
  for (const std::string& word : split(text, ' ')) {
    if (!lines.empty() && text_width(lines.back()) + 1 + text_width(word) <= width) {
      lines.back() += " " + word;
    } else {
      lines.push_back(word);
    }
  }
  return lines;
}

std::string counted(std::size_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace parorch::report
