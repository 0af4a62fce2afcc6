// Keeps the values of secret variables out of what is shown to people, and so passed on.
#pragma once

#include <string>

#include "common/base/json.hpp"

namespace parorch {

/// A variable's value, or HIDDEN if its name or a password in a URL marks it as a secret.
std::string shown_value(const std::string& name, const std::string& value);

/// An `env` object with those values.
Json shown_env(Json env);

/// A config, or some of its keys, with that `env`.
Json without_secrets(Json keys);

/// Likewise for each NAME=VALUE among the words of a config's name.
std::string shown_name(const std::string& name);

}  // namespace parorch
