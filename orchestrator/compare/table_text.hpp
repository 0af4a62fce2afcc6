// Finds the table of PyTorch's `key_averages().table()` in text, as people paste it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace parorch::compare {

/// Of the host or of the device. What the table has no column for is absent.
struct RowTimes {
  std::optional<double> self_ms;
  std::optional<double> self_percent;
  std::optional<double> total_ms;
  std::optional<double> average_ms;
};

struct TableRow {
  std::string name;
  RowTimes host;
  RowTimes device;
  double calls = 0;
};

struct Table {
  std::vector<TableRow> rows;
  std::optional<double> host_ms;  ///< The totals below the table.
  std::optional<double> device_ms;
  bool totals_apart = false;  ///< They did not follow the rows at once, so may be another table's.
  std::vector<std::string> notes;  ///< What was guessed or left out.
};

/// The first table in UTF-8 text; one without rows if there is none.
Table parse_table(std::string_view text);

}  // namespace parorch::compare
