// The tables of training records.
#pragma once

#include "orchestrator/report/ranking.hpp"
#include "orchestrator/report/table.hpp"

namespace parorch::report {

/// The ranking, each failure's reason, the winner and its command.
Table block_table(const RankingGroup& group, const Block& block);

/// For each model that ran at several batch sizes, their winners by throughput.
std::vector<Table> batch_size_tables(const RankingGroup& group);

/// Of offload, copies and fine-tunes: those for which there are records.
std::vector<Table> feature_tables(const std::vector<RankingGroup>& groups);

/// The kinds of machine, with what tells them apart.
Table machine_table(const Records& records);

/// The columns of a ranking, and an entry's row under them.
Table entry_table(const std::string& rank_unit);
std::vector<Cell> entry_cells(const Block& block, const Entry& entry);

}  // namespace parorch::report
