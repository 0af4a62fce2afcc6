// Our own records and hardware profiles as profiles.
#pragma once

#include "common/analysis/hardware.hpp"
#include "orchestrator/compare/profile.hpp"
#include "orchestrator/record/collective_record.hpp"
#include "orchestrator/record/fields.hpp"
#include "orchestrator/record/training_record.hpp"

namespace parorch::compare {

/// What the record says of the config and the machine.
void add_record_facts(Profile& profile, const TrainingRecord& record);

/// Times are those of the median step. Nothing unless the record ended ok with a time.
std::optional<Profile> record_profile(const TrainingRecord& record);

/// Of the collectives that ended ok in both sets of `comm` records. Throws InputError if none did.
std::pair<Profile, Profile> collective_profiles(const CollectiveRecords& a,
                                                const CollectiveRecords& b);

/// The modelled time of one small step's computations, and of a message over each link.
Profile hardware_profile(const Hardware& hardware);

}  // namespace parorch::compare
