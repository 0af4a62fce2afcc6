// What records say, worked out once, and each form that it is written in. See docs/reports.md.
#pragma once

#include "orchestrator/record/collective_record.hpp"
#include "orchestrator/report/nodes.hpp"
#include "orchestrator/report/trials.hpp"

namespace parorch::report {

class Report {
 public:
  Report(std::string name, Records all, double threshold = kUsualThreshold,
         std::vector<Tune> trials = {});
  // The ranking points into the records.
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;

  const std::string title;
  const Records records;  ///< Without the values of secret variables, since reports are passed on.
  // The same, by kind.
  const TrainingRecords training;
  const CollectiveRecords collectives;
  const NodeRecords node_checks;

  const std::vector<RankingGroup> groups;
  const NodeReview nodes;
  const std::vector<Tune> tunes;
};

std::string terminal_text(const Report& report);
std::string markdown_text(const Report& report);
Json json_of(const Report& report);
std::string csv_text(const Report& report);

/// Every figure, each with a name of its own.
std::vector<Figure> figures_of(const Report& report);

/// One file that needs no other, and no network.
std::string page_text(const Report& report);

}  // namespace parorch::report
