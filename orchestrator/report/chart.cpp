#include "orchestrator/report/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "common/base/terminal.hpp"
#include "orchestrator/comm/sizes.hpp"
#include "orchestrator/record/table.hpp"
#include "orchestrator/report/table.hpp"

namespace parorch::report {
namespace {

constexpr double kWidth = 600;
constexpr double kMargin = 14;
constexpr double kLetterWidth = 7;  ///< Of DejaVu Sans, which is wide, at 12 pixels.

/// A class for the page, and the colour on paper.
struct Paint {
  const char* name;
  const char* colour;
};
constexpr Paint kInk = {"ink", "#1b2330"};
constexpr Paint kSoft = {"soft", "#5b6676"};
constexpr Paint kRule = {"rule", "#e1e5eb"};
constexpr Paint kAlarm = {"alarm", "#b84a00"};
constexpr Paint kWhite = {"white", "#ffffff"};
constexpr std::array<Paint, kColours> kPalette = {{{"blue", "#0072b2"},
                                                   {"orange", "#e69f00"},
                                                   {"green", "#009e73"},
                                                   {"purple", "#cc79a7"},
                                                   {"sky", "#56b4e9"},
                                                   {"red", "#d55e00"},
                                                   {"yellow", "#d6c520"},
                                                   {"grey", "#a0a8b4"}}};

constexpr const char* kEnd = " text-anchor='end'";
constexpr const char* kMiddle = " text-anchor='middle'";
constexpr const char* kSmall = " font-size='10.5'";
constexpr const char* kBold = " font-weight='bold'";
constexpr const char* kDashed = " stroke-dasharray='4 3' stroke-width='1.5'";

Paint paint_of(Colour colour) { return kPalette.at(static_cast<std::size_t>(colour)); }

/// Filled from the top down; `y` is how far it has come.
class Canvas {
 public:
  explicit Canvas(const Caption& caption) : label_(caption.title) {
    // Even in DejaVu Sans, which is wide, and all that many Linux machines have.
    constexpr std::size_t kLetters = 98;
    text(kMargin, y += 24, shortened(caption.title, 72), kInk,
         " font-size='15' font-weight='bold'");
    for (const std::string& part : wrapped(caption.subtitle, kLetters))
      text(kMargin, y += 15, shortened(part, kLetters), kSoft, kSmall);
    y += 6;
  }

  /// An element in a colour. `attributes` are markup, and `tip` is text.
  void fill(const char* tag, Paint paint, const std::string& attributes,
            const std::string& tip = "") {
    body_ +=
        fmt::format("<{} class='{}' fill='{}' {}{}\n", tag, paint.name, paint.colour, attributes,
                    tip.empty() ? "/>" : fmt::format("><title>{}</title></{}>", escaped(tip), tag));
  }

  void box(double x, double top, double width, double height, Paint paint,
           const std::string& tip = "", const std::string& more = "") {
    fill("rect", paint,
         fmt::format("x='{:.1f}' y='{:.1f}' width='{:.1f}' height='{:.1f}'{}", x, top, width,
                     height, more),
         tip);
  }

  void stroke(const std::string& path, Paint paint, const std::string& more = "") {
    body_ += fmt::format("<path class='line {}' fill='none' stroke='{}' d='{}'{}/>\n", paint.name,
                         paint.colour, path, more);
  }

  void line(double x1, double y1, double x2, double y2, Paint paint, const std::string& more = "") {
    stroke(fmt::format("M{:.1f} {:.1f}L{:.1f} {:.1f}", x1, y1, x2, y2), paint, more);
  }

  void text(double x, double baseline, const std::string& words, Paint paint,
            const std::string& more = "") {
    body_ += fmt::format("<text class='{}' fill='{}' x='{:.1f}' y='{:.1f}'{}>{}</text>\n",
                         paint.name, paint.colour, x, baseline, more, escaped(words));
  }

  /// Curves differ in shape too, for print in grey.
  void marker(double x, double middle, std::size_t curve, const std::string& tip = "") {
    constexpr std::array kShapes = {"m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
                                    "m-3.2-3.2h6.4v6.4h-6.4z", "m0-4.5l4.3 7.5h-8.6z",
                                    "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z"};
    fill("path", kPalette.at(curve % kColours),
         fmt::format("d='M{:.1f} {:.1f}{}'", x, middle, kShapes.at(curve % kShapes.size())), tip);
  }

  /// Writes the name, and returns where its symbol goes on the line `y`.
  double legend_entry(const std::string& name) {
    const std::string shown = shortened(name, 78);
    const double width = 27 + kLetterWidth * static_cast<double>(text_width(shown));
    if (legend_x_ + width > kWidth) {
      legend_x_ = kMargin;
      y += 17;
    }
    text(legend_x_ + 16, y, shown, kInk, " data-legend=''");
    legend_x_ += width;
    return legend_x_ - width;
  }

  [[nodiscard]] std::string svg() const {
    return fmt::format(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1:.0f}' viewBox='0 0 {0} "
        "{1:.0f}' font-family='Helvetica, Arial, sans-serif' font-size='12' role='img' "
        "aria-label='{2}'>\n<rect class='paper' fill='#fff' width='100%' "
        "height='100%'/>\n{3}</svg>\n",
        kWidth, y + kMargin, escaped(label_), body_);
  }

  double y = 0;

 private:
  std::string label_;
  std::string body_;
  double legend_x_ = kWidth;
};

/// From values to pixels.
struct Scale {
  double least = 0;
  double most = 1;
  bool logarithmic = false;
  double from = 0;
  double to = 1;
  std::vector<double> ticks;

  double operator()(double value) const {
    value = std::clamp(value, least, most);
    return std::lerp(from, to,
                     logarithmic ? std::log(value / least) / std::log(most / least)
                                 : (value - least) / (most - least));
  }
};

/// A foreign record may hold any number.
double drawable(double value) { return value > 1e-12 ? std::min(value, 1e15) : 1e-12; }

/// It starts at the last tick that is not above `least`.
Scale linear_scale(double most, double from, double to, double least = 0) {
  least = std::clamp(least, 0.0, 0.99 * drawable(most));
  const double range = (drawable(most) - least) * 1.03;
  double step = std::pow(10, std::floor(std::log10(range / 6)));
  for (const double factor : {2.0, 2.5, 2.0}) step *= range / step > 6 ? factor : 1;
  Scale scale{std::floor(least / step) * step, least + range, false, from, to};
  for (int i = 0; scale.least + i * step <= scale.most; ++i)
    scale.ticks.push_back(scale.least + i * step);
  return scale;
}

Scale log_scale(double least, double most, double from, double to) {
  Scale scale{drawable(least) / 1.5, drawable(most) * 1.5, true, from, to};
  const double range = scale.most / scale.least;
  const std::vector<double> digits = range > 1e3  ? std::vector{1.0}
                                     : range > 10 ? std::vector{1.0, 2.0, 5.0}
                                                  : std::vector{1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0};
  for (int power = static_cast<int>(std::floor(std::log10(scale.least)));
       std::pow(10, power) <= scale.most; ++power) {
    for (const double digit : digits) {
      const double tick = digit * std::pow(10, power);
      if (tick >= scale.least && tick <= scale.most) scale.ticks.push_back(tick);
    }
  }
  return scale;
}

Scale size_scale(double least, double most, double from, double to) {
  Scale scale{drawable(least) / 1.5, drawable(most) * 1.5, true, from, to};
  const int stride = 1 + static_cast<int>(std::log2(scale.most / scale.least) / 7);
  for (int power = std::max(0, static_cast<int>(std::ceil(std::log2(scale.least))));
       std::ldexp(1, power) <= scale.most; power += stride)
    scale.ticks.push_back(std::ldexp(1, power));
  return scale;
}

std::string tick_text(double value) {
  return value >= 1e6 && value < 1e9 ? fmt::format("{:g}M", value / 1e6)
                                     : fmt::format("{:g}", value);
}

std::string size_tick_text(double bytes) { return comm::format_size(std::llround(bytes)); }

constexpr double kPlotLeft = 76;
constexpr double kPlotRight = kWidth - 2 * kMargin;

/// The grid, the ticks and the titles.
void draw_axes(Canvas& canvas, const Scale& x, const Scale& y, const std::string& x_title,
               const std::string& y_title, std::string (*x_text)(double) = tick_text) {
  const double top = y.to;
  const double bottom = y.from;
  for (const double tick : x.ticks) {
    canvas.line(x(tick), top, x(tick), bottom, kRule);
    canvas.text(x(tick), bottom + 14, x_text(tick), kSoft, std::string(kMiddle) + kSmall);
  }
  for (const double tick : y.ticks) {
    canvas.line(x.from, y(tick), x.to, y(tick), kRule);
    canvas.text(x.from - 6, y(tick) + 4, tick_text(tick), kSoft, std::string(kEnd) + kSmall);
  }
  canvas.stroke(fmt::format("M{} {:.1f}V{:.1f}H{}", x.from, top, bottom, x.to), kSoft);
  canvas.text((x.from + x.to) / 2, bottom + 32, x_title, kInk, kMiddle);
  canvas.text(-(top + bottom) / 2, 22, y_title, kInk,
              std::string(kMiddle) + " transform='rotate(-90)'");
  canvas.y = bottom + 32;
}

constexpr double kRowHeight = 22;
constexpr std::size_t kLabelLetters = 30;

void draw_label(Canvas& canvas, double right, double middle, const std::string& label) {
  constexpr std::size_t kSmallLetters = 38;
  if (text_width(label) <= kLabelLetters) return canvas.text(right, middle + 4, label, kInk, kEnd);
  std::vector<std::string> lines = wrapped(label, kSmallLetters);
  if (lines.size() > 2) lines = {lines[0], lines[1] + " " + lines[2]};
  double baseline = lines.size() == 1 ? middle + 3.5 : middle - 1.5;
  for (const std::string& line : lines) {
    canvas.text(right, baseline, shortened(line, kSmallLetters), kInk,
                std::string(kEnd) + " font-size='10'");
    baseline += 10;
  }
}

void draw_bar(Canvas& canvas, const Scale& scale, const std::vector<Series>& series, const Bar& bar,
              const std::string& unit) {
  const double middle = canvas.y + kRowHeight / 2;
  draw_label(canvas, scale.from - 8, middle, bar.label);
  double sum = 0;
  for (std::size_t i = 0; i < bar.parts.size(); ++i) {
    if (!(bar.parts[i] > 0)) continue;
    canvas.box(scale(sum), middle - 7, scale(sum + bar.parts[i]) - scale(sum), 14,
               paint_of(series[i].colour),
               fmt::format("{}: {} {} ({})", bar.label, format_figure(bar.parts[i]), unit,
                           series[i].name));
    sum += bar.parts[i];
  }
  if (bar.spread && bar.spread->known) {
    canvas.stroke(fmt::format("M{:.1f} {:.1f}v8m0-4H{:.1f}m0-4v8", scale(bar.spread->low),
                              middle - 4, scale(bar.spread->high)),
                  kInk);
  }
  if (bar.limit)
    canvas.line(scale(*bar.limit), canvas.y, scale(*bar.limit), canvas.y + kRowHeight, kAlarm,
                kDashed);
  if (bar.failure.empty()) {
    canvas.text(kWidth - kMargin, middle + 4, bar.text, kInk, kEnd);
  } else if (sum > 0) {
    canvas.text(kWidth - kMargin, middle + 4, "× " + bar.text, kAlarm, std::string(kEnd) + kBold);
  } else {
    canvas.text(scale.from + 5, middle + 4, "× " + shortened(bar.failure, 30), kAlarm, kBold);
  }
  canvas.y += kRowHeight;
}

void draw_facet(Canvas& canvas, const std::vector<Series>& series, const Facet& facet, double left,
                double right) {
  double most = 0;
  for (const Bar& bar : facet.bars) {
    most = std::max({most, std::accumulate(bar.parts.begin(), bar.parts.end(), 0.0),
                     bar.spread.value_or(Spread()).high, bar.limit.value_or(0)});
  }
  const Scale scale = linear_scale(most, left, right);
  canvas.text(kMargin, canvas.y += 22, shortened(facet.title, 76), kInk, kBold);
  canvas.text(kWidth - kMargin, canvas.y, facet.unit, kSoft, std::string(kEnd) + kSmall);
  canvas.y += 5;
  const double bottom = canvas.y + kRowHeight * static_cast<double>(facet.bars.size());
  for (const double tick : most > 0 ? scale.ticks : std::vector<double>()) {
    canvas.line(scale(tick), canvas.y, scale(tick), bottom, kRule);
    canvas.text(scale(tick), bottom + 12, tick_text(tick), kSoft, std::string(kMiddle) + kSmall);
  }
  for (const Bar& bar : facet.bars) draw_bar(canvas, scale, series, bar, facet.unit);
  if (facet.left_out > 0) {
    canvas.text(left - 8, bottom + 12, fmt::format("and {} more", facet.left_out), kSoft,
                std::string(kEnd) + kSmall);
  }
  canvas.y += 12;
}

void draw_limit_legend(Canvas& canvas, const std::string& name) {
  const double x = canvas.legend_entry(name) + 6;
  canvas.line(x, canvas.y - 10, x, canvas.y + 1, kAlarm, kDashed);
}

void draw_curve(Canvas& canvas, const Scale& x, const Scale& y, const Curve& curve,
                std::size_t index, bool joined_up, bool marked = true) {
  std::string path;
  for (const Point& point : curve.points) {
    path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', x(point.x), y(point.y.median));
    if (!point.y.known) continue;
    canvas.stroke(fmt::format("M{:.1f} {:.1f}h6m-3 0V{:.1f}m-3 0h6", x(point.x) - 3, y(point.y.low),
                              y(point.y.high)),
                  kPalette.at(index));
  }
  if (joined_up) canvas.stroke(path, kPalette.at(index), " stroke-width='1.8'");
  if (!marked) return;
  for (const Point& point : curve.points)
    canvas.marker(x(point.x), y(point.y.median), index, point.tip);
}

}  // namespace

std::string bar_chart(const Caption& caption, const std::vector<Series>& series,
                      const std::vector<Facet>& facets, const std::string& limit) {
  std::size_t label_letters = 10;
  std::size_t text_letters = 5;
  std::vector<bool> used(series.size());
  bool has_limit = false;
  for (const Facet& facet : facets) {
    for (const Bar& bar : facet.bars) {
      label_letters = std::clamp(text_width(bar.label), label_letters, kLabelLetters);
      text_letters = std::clamp<std::size_t>(text_width(bar.text) + (bar.failure.empty() ? 0 : 3),
                                             text_letters, 20);
      has_limit = has_limit || bar.limit;
      for (std::size_t i = 0; i < bar.parts.size(); ++i) used[i] = used[i] || bar.parts[i] > 0;
    }
  }
  Canvas canvas(caption);
  for (std::size_t i = 0; i < series.size(); ++i) {
    if (!used[i]) continue;
    const double x = canvas.legend_entry(series[i].name);
    canvas.box(x, canvas.y - 10, 11, 11, paint_of(series[i].colour));
  }
  if (has_limit) draw_limit_legend(canvas, limit);
  canvas.y += 4;
  for (const Facet& facet : facets) {
    draw_facet(canvas, series, facet,
               kMargin + 14 + kLetterWidth * static_cast<double>(label_letters),
               kWidth - kMargin - 12 - kLetterWidth * static_cast<double>(text_letters));
  }
  return canvas.svg();
}

std::string curve_chart(const Caption& caption, Plot plot, const std::string& x_title,
                        const std::string& y_title, const std::vector<Curve>& curves) {
  Canvas canvas(caption);
  std::vector<double> xs;
  std::vector<double> ys;
  for (std::size_t i = 0; i < curves.size(); ++i) {
    const double x = canvas.legend_entry(curves[i].name);
    canvas.marker(x + 6, canvas.y - 4, i);
    for (const Point& point : curves[i].points) {
      xs.push_back(point.x);
      ys.insert(ys.end(), {point.y.low, point.y.high});
    }
  }
  const bool parity = plot == Plot::parity;
  if (parity) {
    xs.insert(xs.end(), ys.begin(), ys.end());
    ys = xs;
  }
  const double left = kPlotLeft;
  const double right = kPlotRight;
  const double top = canvas.y + 16;
  const double bottom = top + (parity ? 320 : 240);
  const Scale x =
      (parity ? log_scale : size_scale)(std::ranges::min(xs), std::ranges::max(xs), left, right);
  const Scale y = plot == Plot::linear_by_size
                      ? linear_scale(std::ranges::max(ys), bottom, top)
                      : log_scale(std::ranges::min(ys), std::ranges::max(ys), bottom, top);
  draw_axes(canvas, x, y, x_title, y_title, parity ? tick_text : size_tick_text);
  if (parity) {
    canvas.fill(
        "path", kSoft,
        fmt::format(
            "opacity='.15' d='M{0} {1:.1f}V{2:.1f}L{3:.1f} {4:.1f}H{5}V{6:.1f}L{7:.1f} {1:.1f}z'",
            left, bottom, y(y.least * 1.1), x(x.most / 1.1), top, right, y(y.most * 0.9),
            x(x.least / 0.9)));
    canvas.line(left, bottom, right, top, kSoft);
  }
  for (std::size_t i = 0; i < curves.size(); ++i) draw_curve(canvas, x, y, curves[i], i, !parity);
  return canvas.svg();
}

std::string linear_chart(const Caption& caption, const LinearAxes& axes,
                         const std::vector<LinearCurve>& curves) {
  Canvas canvas(caption);
  std::vector<double> xs;
  if (axes.x_limit) xs.push_back(*axes.x_limit);
  std::vector<double> ys;
  for (std::size_t i = 0; i < curves.size(); ++i) {
    const Curve& curve = curves[i].curve;
    if (curve.points.empty()) continue;
    const double x = canvas.legend_entry(curve.name);
    if (curves[i].marked) {
      canvas.marker(x + 6, canvas.y - 4, i);
    } else {
      canvas.line(x, canvas.y - 4, x + 12, canvas.y - 4, kPalette.at(i), " stroke-width='1.8'");
    }
    for (const Point& point : curve.points) {
      xs.push_back(point.x);
      ys.push_back(point.y.median);
    }
  }
  if (axes.x_limit) draw_limit_legend(canvas, axes.limit_name);
  const double top = canvas.y + 16;
  const Scale x = linear_scale(std::ranges::max(xs), kPlotLeft, kPlotRight, std::ranges::min(xs));
  const Scale y = linear_scale(std::ranges::max(ys), top + 260, top, std::ranges::min(ys));
  draw_axes(canvas, x, y, axes.x_title, axes.y_title);
  if (axes.x_limit) canvas.line(x(*axes.x_limit), top, x(*axes.x_limit), y.from, kAlarm, kDashed);
  for (std::size_t i = 0; i < curves.size(); ++i) {
    if (!curves[i].curve.points.empty())
      draw_curve(canvas, x, y, curves[i].curve, i, curves[i].joined_up, curves[i].marked);
  }
  return canvas.svg();
}

std::string matrix_chart(const Caption& caption, int ranks, const std::vector<Link>& links) {
  Canvas canvas(caption);
  const double side = std::min(64.0, (kWidth - 80) / ranks);
  const double height = std::min(side, 36.0);
  const double left = 60;
  const double top = canvas.y + 24;
  const double gap = ranks > 32 ? 0 : 1.5;
  canvas.text(left - 8, top - 6, "rank", kSoft, std::string(kEnd) + kSmall);
  for (int rank = 0; rank < ranks; rank += 1 + (ranks - 1) / 16) {
    const std::string name = std::to_string(rank);
    canvas.text(left + (rank + 0.5) * side, top - 6, name, kSoft, kMiddle);
    canvas.text(left - 8, top + (rank + 0.5) * height + 4, name, kSoft, kEnd);
  }
  double most = 0;
  for (const Link& link : links) most = std::max(most, link.value.value_or(0));
  for (const Link& link : links) {
    const double share = link.value.value_or(most) / drawable(most);
    const bool marked = link.alarm || !link.value;
    const std::string text = link.value ? fmt::format("{:.{}f}", *link.value,
                                                      *link.value >= 100  ? 0
                                                      : *link.value >= 10 ? 1
                                                                          : 2)
                                        : "×";
    for (const auto& [row, column] : {std::pair(link.a, link.b), std::pair(link.b, link.a)}) {
      const double x = left + column * side;
      const double y = top + row * height;
      canvas.box(x, y, side - gap, height - gap, marked ? kAlarm : paint_of(Colour::blue),
                 fmt::format("{} and {}: {}", row, column, link.value ? text : "failed"),
                 marked ? "" : fmt::format(" opacity='{:.2f}'", 0.08 + 0.55 * share));
      if (side >= 30)
        canvas.text(x + side / 2, y + height / 2 + 3, text, marked ? kWhite : kInk,
                    std::string(kMiddle) + kSmall);
    }
  }
  canvas.y = top + ranks * height;
  return canvas.svg();
}

}  // namespace parorch::report
