// Text that is safe to show, and that fits its columns.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace parorch {

inline constexpr std::size_t kTerminalWidth = 100;

/// In characters, of UTF-8.
std::size_t text_width(std::string_view text);

/// Control characters, which a log may hold and a terminal would obey, become spaces.
std::string printable(std::string text);

/// Any bytes as one printable line of valid UTF-8, cut to about `max_bytes`.
std::string quotable(std::string_view text, std::size_t max_bytes = 400);

/// At most `width` characters, of which the last says that more were cut.
std::string shortened(std::string text, std::size_t width);

/// Broken at spaces.
std::vector<std::string> wrapped(const std::string& text, std::size_t width);

/// Printable lines that flow down beside `lead`, those after the first `hang` further in.
std::string paragraph(const std::string& text, const std::string& lead = "", std::size_t hang = 0);

/// Aligned columns, indented. Those whose letter in `alignment` is 'r' go right, and those with 'l'
/// wrap so that the table fits the terminal.
std::string format_columns(const std::vector<std::vector<std::string>>& rows,
                           std::string_view alignment);

}  // namespace parorch
