// A titled table that knows no format, and the text that is safe to show in each.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "orchestrator/record/legend.hpp"

namespace parorch::report {

struct Cell {
  Cell(std::string words = "", std::optional<double> number = std::nullopt)
      : text(std::move(words)), value(number) {}

  std::string text;
  std::optional<double> value;  ///< What the page sorts by, where not by the text.
};

Cell figure_cell(const std::optional<double>& value);
Cell percent_cell(const std::optional<double>& part);
Cell gigabytes_cell(const std::optional<double>& gigabytes);

struct Table {
  std::string title;
  std::string subtitle;
  std::vector<std::string> columns;
  std::string alignment;  ///< A letter for each column: 'l' or 'r'.
  std::vector<std::vector<Cell>> rows;
  std::vector<std::string> notes;
  std::string command;  ///< Shown last, as code.

  void drop_column(std::size_t column);
  /// Those in which no row has anything but "-".
  void drop_empty_columns();
};

Legend legend_of(std::span<const Table> tables);

/// Within 100 columns, but for the command and what has no space to break at.
std::string terminal_text(const Table& table);
std::string markdown_text(const Table& table);

/// For HTML and SVG, in text and in quoted attributes.
std::string escaped(const std::string& text);

}  // namespace parorch::report
