#include "common/config/options.hpp"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "common/base/values.hpp"

namespace parorch {

std::string Options::text(const std::string& name, const std::string& usual) const {
  return has(name) ? given.at(name).back() : usual;
}

std::vector<std::string> Options::all(const std::string& name) const {
  return has(name) ? given.at(name) : std::vector<std::string>();
}

int Options::count(const std::string& name, int usual, int least, int most) const {
  if (!has(name)) return usual;
  return read(name, "", [&](const std::string& typed) {
    return static_cast<int>(read_integer(typed, least, most));
  });
}

double Options::share(const std::string& name, double usual) const {
  if (!has(name)) return usual;
  return read(name, "", [](const std::string& typed) {
    char* end = nullptr;
    const double percent = std::strtod(typed.c_str(), &end);
    const std::string_view unit = end;
    const bool clear =
        unit == "%" || unit == " %" || (unit.empty() && (percent >= 1 || percent == 0));
    if (end == typed.c_str() || !clear || !(percent >= 0 && percent < 1e9))
      throw InputError("must be a percentage such as 5%, not \"" + typed + "\"");
    return percent / 100;
  });
}

}  // namespace parorch
