// Completes a model's snapshot in the cache.
#pragma once

#include "common/hub/cache.hpp"
#include "orchestrator/fetch/hub_client.hpp"

namespace parorch {

/// All files are of one commit: the one that is cached, else the main branch's. `say` gets lines
/// that stay, and `show` the live one. Throws HubError and InputError.
void download_model(const std::string& id, HubFiles files, const Say& say, const Say& show);

}  // namespace parorch
