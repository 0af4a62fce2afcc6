#include "orchestrator/report/html.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/words.hpp"

namespace parorch::report {
namespace {

constexpr const char* kStyle =
#include "page.css.inc"
    ;
constexpr const char* kScript =
#include "page.js.inc"
    ;

}  // namespace

std::string element(const char* tag, const char* style, const std::string& text) {
  return text.empty() ? "" : fmt::format("<{0} class='{1}'>{2}</{0}>", tag, style, escaped(text));
}

std::string command_html(const std::string& command) {
  if (command.empty()) return "";
  std::string words;
  // A browser would break a line after a flag's dashes.
  for (std::size_t start = 0; start < command.size();) {
    const std::size_t end = std::min(command.find(" --", start), command.size());
    words += fmt::format("{}<span>{}</span>", start == 0 ? "" : " ",
                         escaped(command.substr(start, end - start)));
    start = end + 1;
  }
  return "<div class='command'><code>" + words + "</code><button class='copy'>Copy</button></div>";
}

std::string rows_html(const Table& table, const std::vector<std::string>& attributes) {
  const auto side = [&](std::size_t column) {
    return table.alignment[column] == 'r' ? " class='r'" : "";
  };
  std::string html = "<div class='scroll'><table class='sortable'><thead><tr>";
  for (std::size_t i = 0; i < table.columns.size(); ++i)
    html += fmt::format("<th{}><button>{}</button></th>", side(i), escaped(table.columns[i]));
  html += "</tr></thead><tbody>\n";
  for (std::size_t row = 0; row < table.rows.size(); ++row) {
    html += fmt::format("<tr{}>", attributes.empty() ? "" : attributes[row]);
    for (std::size_t i = 0; i < table.columns.size(); ++i) {
      const Cell& cell = table.rows[row][i];
      html += fmt::format("<td{}{}>{}</td>", side(i),
                          cell.value ? fmt::format(" data-value='{}'", *cell.value) : "",
                          escaped(cell.text));
    }
    html += "</tr>\n";
  }
  return html + "</tbody></table></div>" +
         element("p", "quiet legend", legend_of({&table, 1}).text());
}

std::string table_html(const Table& table, const char* style) {
  std::string html = fmt::format("<div class='card {}'>{}{}", style, element("h3", "", table.title),
                                 element("p", "quiet", table.subtitle));
  if (!table.rows.empty()) html += rows_html(table);
  if (!table.notes.empty()) html += "<ul>";
  for (const std::string& note : table.notes) html += element("li", "", note);
  return html + (table.notes.empty() ? "</div>\n" : "</ul></div>\n");
}

std::string tables_html(const std::vector<Table>& tables) {
  std::string html;
  for (const Table& table : tables) html += table_html(table);
  return html;
}

std::string figure_html(const Figure& figure) {
  return "<figure class='card'>" + figure.svg + "</figure>\n";
}

std::string figures_html(const std::vector<Figure>& figures) {
  constexpr std::size_t kMostUnfolded = 6;
  if (figures.empty()) return "";
  std::string html = "<div class='figures'>";
  for (std::size_t i = 0; i < figures.size(); ++i) {
    if (i == kMostUnfolded) {
      html += fmt::format("</div><details><summary>{}</summary><div class='figures'>",
                          counted(figures.size() - i, "more figure"));
    }
    html += figure_html(figures[i]);
  }
  return html + (figures.size() > kMostUnfolded ? "</div></details>" : "</div>");
}

std::string document_html(const Document& document) {
  return fmt::format(
      "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>\n"
      "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
      "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; "
      "style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n"
      "<title>{0} · parorch</title>\n<style>\n{1}</style></head>\n"
      "<body><header><div><h1>{0}</h1>{2}</div>"
      "<nav>{3}<button id='theme'>Light or dark</button></nav></header>\n<main>\n{4}</main>\n"
      "<footer>Made by parorch {5}. {6}</footer>\n"
      "<dialog><form method='dialog'><button>Close</button></form>"
      "<div id='detail'></div></dialog>\n{7}<script>\n{8}</script></body></html>\n",
      escaped(document.title), kStyle, element("p", "quiet", document.subtitle), document.links,
      document.sections, PARORCH_VERSION, escaped(document.footnote), document.details, kScript);
}

}  // namespace parorch::report
