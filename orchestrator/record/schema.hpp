// JSON Schemas (draft 7) of what users write and of what they read.
#pragma once

#include "common/base/json.hpp"

namespace parorch {

/// Of a sweep file in its plain form; parorch itself is more forgiving.
Json sweep_schema();

/// Of a record, or of an array of them such as results.json. Later releases may add fields.
Json record_schema();

}  // namespace parorch
