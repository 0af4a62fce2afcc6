// A `command` trains its model itself, and may know it by a name or in a layout that parorch does
// not.
#pragma once

#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

ModelSpec known_by_name(const std::string& name);

/// Whether a command's model stays as it was typed, is only a name in ids, and limits no layout. So
/// it is with every model that release 1c44c11 could not read, since sweeps written then must keep
/// their arguments and ids. Its sizes, where they are known, still serve placeholders and MFU.
bool goes_by_name(const Config& config, const ModelSpec& model);

}  // namespace parorch
