// Charts as SVG. Colours are plain attributes, which every program that sets a paper
// reads; the page restyles them by class.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "orchestrator/record/spread.hpp"

namespace parorch::report {

/// Of Okabe and Ito's palette, which all kinds of colour-blindness tell apart.
enum class Colour : std::uint8_t { blue, orange, green, purple, sky, red, yellow, grey };
inline constexpr std::size_t kColours = 8;

struct Caption {
  std::string title;
  std::string subtitle;
};

struct Series {
  std::string name;
  Colour colour;
};

struct Bar {
  std::string label;
  std::vector<double> parts;  ///< One for each series, stacked.
  std::optional<Spread> spread;
  std::optional<double> limit;
  std::string text;     ///< At the row's end.
  std::string failure;  ///< Marked with a cross.
};

/// Bars on an axis of their own.
struct Facet {
  std::string title;
  std::string unit;
  std::vector<Bar> bars;
  std::size_t left_out = 0;
};

/// `limit` names the dashed line in the legend.
std::string bar_chart(const Caption& caption, const std::vector<Series>& series,
                      const std::vector<Facet>& facets, const std::string& limit = "");

struct Point {
  double x = 0;
  Spread y;
  std::string tip;
};

struct Curve {
  std::string name;
  std::vector<Point> points;  ///< Positive; by rising x where they are joined up.
};

/// `x` is logarithmic in all: message sizes, or for `parity` the same quantity as `y`.
enum class Plot : std::uint8_t { linear_by_size, log_by_size, parity };

/// There must be a point, and at most kColours curves.
std::string curve_chart(const Caption& caption, Plot plot, const std::string& x_title,
                        const std::string& y_title, const std::vector<Curve>& curves);

/// A curve on linear axes, whose points may be zero.
struct LinearCurve {
  Curve curve;
  bool joined_up = false;
  bool marked = true;
};

/// They span the points and the limit.
struct LinearAxes {
  std::string x_title;
  std::string y_title;
  std::optional<double> x_limit;  ///< A dashed line,
  std::string limit_name;         ///< and its name in the legend.
};

/// There must be a point. A curve without one keeps its colour, and is left out of the legend.
std::string linear_chart(const Caption& caption, const LinearAxes& axes,
                         const std::vector<LinearCurve>& curves);

struct Link {
  int a = 0;
  int b = 0;
  std::optional<double> value;  ///< Nothing if it failed.
  bool alarm = false;
};

std::string matrix_chart(const Caption& caption, int ranks, const std::vector<Link>& links);

}  // namespace parorch::report
