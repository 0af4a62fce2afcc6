// The page of `plan --html`: each layout's predicted speed against its memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace parorch::report {

struct PlanRow {
  std::string layout;
  double tokens_per_rank = 0;  ///< A second.
  std::optional<double> mfu;
  double step_ms = 0;
  double exposed_communication_ms = 0;
  double bubble_ms = 0;
  double memory_gb = 0;
  bool fits = false;
  bool too_close_to_call = false;
};

struct PlanPage {
  std::string model;
  std::string heading;  ///< The job and the hardware.
  bool on_gpus = true;
  double limit_gb = 0;
  std::string command;        ///< Of the best layout.
  std::vector<PlanRow> rows;  ///< The best first; never empty.
  std::size_t legal = 0;      ///< How many layouts they were chosen from.
};

std::string page_text(const PlanPage& plan);

}  // namespace parorch::report
