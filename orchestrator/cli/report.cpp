// parorch report: what the records say, in the terminal and in files.
#include "orchestrator/cli/report.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/comm/results.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/report/report.hpp"
#include "orchestrator/slurm/ledger.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;
using report::Report;

struct Format {
  const char* flag;
  std::string (*write)(const Report&);
};
constexpr std::array<Format, 3> kFormats = {{{"--html", report::page_text},
                                             {"--csv", report::csv_text},
                                             {"--markdown", report::markdown_text}}};

double threshold_of(const Arguments& arguments) {
  const double share = arguments.share("--threshold", report::kUsualThreshold);
  if (share > 0 && share < 1) return share;
  throw InputError("--threshold must be a percentage between 0% and 100%, such as 10%");
}

/// Returns the format that goes to standard output in place of the table, if one does.
const Format* check_outputs(const Arguments& arguments, const std::vector<fs::path>& inputs) {
  const Format* printed = nullptr;
  std::vector<fs::path> taken;
  for (const Format& format : kFormats) {
    if (!arguments.has(format.flag)) continue;
    const std::string name = arguments.text(format.flag);
    if (name == "-") {
      if (printed != nullptr || arguments.has("--json"))
        throw InputError("only one form can go to standard output; give the others a file");
      printed = &format;
      continue;
    }
    const fs::path path = file_to_write(format.flag, name);
    std::error_code absent;
    const auto is_same = [&](const fs::path& other) { return fs::equivalent(path, other, absent); };
    // As from `report --html results/*.json`, which takes the first input for the page.
    if (path.extension() == ".json" || std::ranges::any_of(inputs, is_same) ||
        std::ranges::count(taken, path) > 0) {
      throw InputError(fmt::format(
          "{} {} would overwrite records or another output; name another file", format.flag, name));
    }
    taken.push_back(path);
  }
  if (arguments.has("--svg")) require_writable(arguments.text("--svg"));
  return printed;
}

std::string title_of(const std::vector<fs::path>& paths) {
  constexpr std::size_t kMostNamed = 3;
  if (paths.size() > kMostNamed) return "Results";
  std::vector<std::string> names;
  for (const fs::path& given : paths) {
    fs::path path = fs::weakly_canonical(fs::absolute(given));
    if (path.filename() == "results.json") path = path.parent_path();
    names.push_back(fs::is_directory(path) ? path.filename() : path.stem());
  }
  return joined(names);
}

/// Of the folders, and of those whose results.json is named. The rest of a report does without.
std::vector<report::Tune> tunes_in(const std::vector<fs::path>& paths, const Warn& warn) {
  std::vector<report::Tune> tunes;
  for (const fs::path& path : paths) {
    try {
      report::Tune tune =
          report::read_trials(path.filename() == "results.json" ? path.parent_path() : path);
      if (!tune.empty()) tunes.push_back(std::move(tune));
    } catch (const InputError& error) {
      warn(error.what());
    }
  }
  return tunes;
}

void write_figures(Session& session, const Report& report, const fs::path& folder) {
  const std::vector<report::Figure> figures = figures_of(report);
  if (figures.empty()) session.console.warning("the records have nothing to draw");
  for (const report::Figure& figure : figures) {
    const fs::path path = folder / (figure.name + ".svg");
    replace_file(path, figure.svg);
    session.console.line("wrote " + path.string());
  }
}

int run_report(Session& session, const Arguments& arguments) {
  const double threshold = threshold_of(arguments);
  const Warn warn = session.console.warnings();
  const std::vector<std::string> names = arguments.all("PATH");
  const std::vector<fs::path> paths(names.begin(), names.end());
  auto [records, files] = comm::read_results(paths, warn);
  for (const fs::path& path : paths) {
    if (fs::is_directory(path))
      std::ranges::move(unanswered_nodes(Store(path, warn)), std::back_inserter(records));
  }
  if (records.empty()) {
    throw InputError(fmt::format(
        "{} holds no records; name a results folder or file, such as results/full", joined(names)));
  }
  const Format* printed = check_outputs(arguments, files);

  const Report report(arguments.text("--title", title_of(paths)), std::move(records), threshold,
                      tunes_in(paths, warn));
  if (printed != nullptr) {
    print(printed->write(report));
  } else {
    print(arguments.has("--json") ? json_text(json_of(report), 1) + "\n" : terminal_text(report));
  }
  for (const Format& format : kFormats) {
    if (!arguments.has(format.flag) || &format == printed) continue;
    replace_file(fs::weakly_canonical(fs::absolute(arguments.text(format.flag))),
                 format.write(report));
    session.console.line("wrote " + arguments.text(format.flag));
  }
  if (arguments.has("--svg")) write_figures(session, report, arguments.text("--svg"));
  return report.nodes.findings.empty() ? 0 : 1;
}

}  // namespace

std::string leave_report(Session& session, const Store& store) {
  const fs::path page = store.folder() / "report.html";
  const auto version = [&] {
    return std::pair(fs::last_write_time(store.results_file()),
                     fs::file_size(store.results_file()));
  };
  try {
    const auto read = version();
    Records records = read_records(store.results_file(), session.console.warnings());
    std::ranges::move(unanswered_nodes(store), std::back_inserter(records));
    const std::string title = fs::canonical(store.folder()).filename();
    const std::string text =
        page_text(Report(title, std::move(records), report::kUsualThreshold,
                         tunes_in({store.folder()}, session.console.warnings())));
    // A shard that has added records meanwhile leaves a fuller page, which this must not replace.
    if (version() == read || !fs::exists(page)) replace_file(page, text);
  } catch (const std::exception& error) {
    session.console.warning(fmt::format("no report.html: {}", error.what()));
    return "";
  }
  return fmt::format("Report: {}\n", page.string());
}

Command report_command() {
  return {"report",
          "Rank the layouts in saved results, and name failures and slow nodes",
          {{"Print the rankings", "parorch report results/full"},
           {"Also write a page, and each figure as a file",
            "parorch report results/full --html full.html --svg figures"}},
          "reports.md",
          {{"PATH", "...", "Files and folders: ours, parallelism-benchmark's and nccl-tests'"},
           {"--html", "FILE", "Write a page with the figures, which opens offline"},
           {"--csv", "FILE", "Write a row for each config; - is standard output"},
           {"--markdown", "FILE", "Write the tables; - is standard output"},
           {"--svg", "DIR", "Write each figure as a file"},
           {"--title", "TEXT", "The page's heading [the name of the folder or file]"},
           {"--threshold", "PERCENT", "Exit 1 for a node or GPU this far below its peers [10%]"}},
          false,
          run_report};
}

}  // namespace parorch
