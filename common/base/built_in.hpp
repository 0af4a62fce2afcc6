// A profile that is compiled into the program; see parorch_embed_profiles in cmake/Embed.cmake.
#pragma once

namespace parorch {

struct BuiltIn {
  const char* name;
  const char* text;
};

}  // namespace parorch
