// What a person sees of a fine-tune, and the record's `finetune`.
#pragma once

#include <memory>

#include "orchestrator/finetune/request.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch {

std::shared_ptr<Follower> follow_finetune(Console& console, const FinetuneJob& job);

/// The lines that follow format_record's.
std::string format_finetune(const TrainingRecord& record, const std::filesystem::path& out);

}  // namespace parorch
