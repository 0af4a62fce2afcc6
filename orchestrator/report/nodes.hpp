// Which nodes and GPUs stand out from their peers, by the records of `parorch accept`.
#pragma once

#include "orchestrator/record/node_record.hpp"
#include "orchestrator/report/figures.hpp"
#include "orchestrator/report/table.hpp"

namespace parorch::report {

inline constexpr double kUsualThreshold = 0.1;

struct Finding {
  std::string node;
  std::string gpu;   ///< Empty for the whole node.
  std::string kind;  ///< "slow", "failed", "alarm", or "missing" for a node with no result.
  std::string text;
  std::optional<double> ratio;  ///< To the peers' speed.
};

struct NodeReview {
  std::size_t nodes = 0;
  std::vector<Finding> findings;
  Table summary;  ///< The verdict, and a note for each finding.
  Table details;  ///< A row for each node and check.
  std::vector<Figure> figures;
};

/// Peers are the nodes that ran the same check on the same kind of device. Of each, the latest
/// record counts. `threshold` is how far below its peers a speed may be, from 0 to 1.
NodeReview review_nodes(const NodeRecords& records, double threshold);

}  // namespace parorch::report
