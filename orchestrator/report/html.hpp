// The parts that pages are made of. Each takes text and escapes it, unless it says markup.
#pragma once

#include "orchestrator/report/figures.hpp"
#include "orchestrator/report/table.hpp"

namespace parorch::report {

/// Nothing for no text.
std::string element(const char* tag, const char* style, const std::string& text);

std::string command_html(const std::string& command);

/// `attributes` has markup for each row, or is empty.
std::string rows_html(const Table& table, const std::vector<std::string>& attributes = {});
std::string table_html(const Table& table, const char* style = "");
std::string tables_html(const std::vector<Table>& tables);

std::string figure_html(const Figure& figure);
std::string figures_html(const std::vector<Figure>& figures);

struct Document {
  std::string title;
  std::string subtitle;
  std::string footnote;
  // Markup.
  std::string links;
  std::string sections;
  std::string details;
};

/// One file that needs no other, and no network.
std::string document_html(const Document& document);

}  // namespace parorch::report
