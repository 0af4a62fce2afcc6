// What a fine-tune finds in its folders, and what it may do to that.
#pragma once

#include "common/finetune/snapshot.hpp"
#include "orchestrator/finetune/request.hpp"
#include "orchestrator/process/descriptor.hpp"

namespace parorch {

/// Of the latest checkpoint, or else of the saved model. Throws InputError if it is damaged.
std::optional<History> earlier_history(const FinetuneRequest& request);

/// Throws InputError, which names each difference, unless the job continues that history.
void require_same_settings(const FinetuneRequest& request, const History& earlier,
                           const Recipe& recipe);

/// Makes the folders ready, and keeps other fine-tunes out while the result lives. With `fresh` it
/// drops the checkpoints and moves an earlier model aside. Throws InputError.
[[nodiscard]] Descriptor claim_folders(Console& console, const FinetuneJob& job, bool fresh);

/// What ranks that have ended left half written, which may be keeping a disk full.
void drop_partial_files(const Recipe& recipe);

/// Once the model is saved.
void drop_checkpoints(const Recipe& recipe);

}  // namespace parorch
