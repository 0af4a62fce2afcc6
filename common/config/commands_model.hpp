// A `command` trains its model itself, and may know it by a name or in a layout that parorch does
// not.
#pragma once

#include "common/config/config.hpp"
#include "common/model/spec.hpp"

namespace parorch {

ModelSpec known_by_name(const std::string& name);

/// Whether a command's model stays as it was typed, is only a name in ids, and limits no layout.
/// That is every model but the plain ones of the families with reserved presets; stored ids depend
/// on it. Its sizes, where they are known, still serve placeholders and MFU.
bool goes_by_name(const Config& config, const ModelSpec& model);

}  // namespace parorch
