#include "orchestrator/report/table.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"
#include "orchestrator/record/table.hpp"

namespace parorch::report {
namespace {

using Words = std::vector<std::string>;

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

void Table::drop_column(std::size_t column) {
  const auto place = static_cast<std::ptrdiff_t>(column);
  for (auto& row : rows) row.erase(row.begin() + place);
  columns.erase(columns.begin() + place);
  alignment.erase(column, 1);
}

void Table::drop_empty_columns() {
  for (auto column = std::ssize(columns) - 1; column >= 0; --column) {
    const auto is_empty = [&](const std::vector<Cell>& row) {
      return row[column].text.empty() || row[column].text == "-";
    };
    if (std::ranges::all_of(rows, is_empty)) drop_column(column);
  }
}

Legend legend_of(std::span<const Table> tables) {
  Legend legend;
  for (const Table& table : tables) {
    for (std::size_t i = 0; i < table.columns.size() && !table.rows.empty(); ++i) {
      legend.add(table.columns[i]);
      if (table.columns[i] != "layout" && table.columns[i] != "status") continue;
      for (const auto& row : table.rows) legend.add_words_of(row[i].text);
    }
  }
  return legend;
}

std::string terminal_text(const Table& table) {
  constexpr std::size_t kHang = 2;
  std::vector<Words> lines = {table.columns};
  for (const auto& row : table.rows) {
    Words& line = lines.emplace_back();
    for (const Cell& cell : row) line.push_back(printable(cell.text));
  }
  std::string text = paragraph(table.title, "", kHang) + paragraph(table.subtitle, "  ", kHang);
  if (!table.rows.empty()) text += format_columns(lines, table.alignment);
  for (const std::string& note : table.notes) text += paragraph(note, "  ", kHang);
  if (!table.command.empty()) text += "  to time it again:\n    " + printable(table.command) + "\n";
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

}  // namespace parorch::report
