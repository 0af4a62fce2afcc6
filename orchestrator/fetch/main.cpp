// parorch-fetch ID config|tokenizer|weights: the one program that reaches the Hub and reads the
// token. It writes a JSON object a line: {"progress"} for the live line, {"line"} for one that
// stays, and at a failure {"error", "unreachable"}.
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "common/base/json.hpp"
#include "orchestrator/fetch/download.hpp"

namespace {

using namespace parorch;

void tell(const Json& message) {
  std::puts(message.dump(-1, ' ', false, Json::error_handler_t::replace).c_str());
  std::fflush(stdout);
}

int fail(const std::exception& error, bool unreachable) {
  tell({{"error", error.what()}, {"unreachable", unreachable}});
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto* const files = std::ranges::find(kHubFilesNames, words.empty() ? "" : words.back());
  if (words.size() != 2 || files == kHubFilesNames.end() || !is_hub_id(words[0])) {
    std::fputs("parorch-fetch is started by parorch; see parorch fetch --help.\n", stderr);
    return 2;
  }
  // A file size limit then fails a write, which gets a message.
  std::signal(SIGXFSZ, SIG_IGN);
  // Python takes this spelling too, and libcurl does not.
  if (const auto proxy = first_variable({"HTTP_PROXY"})) setenv("http_proxy", proxy->c_str(), 0);
  try {
    download_model(
        words[0], static_cast<HubFiles>(files - kHubFilesNames.begin()),
        [](const std::string& text) {
          tell({{"line", text}});
        },
        [](const std::string& text) {
          tell({{"progress", text}});
        });
    return 0;
  } catch (const HubError& error) {
    return fail(error, error.unreachable);
  } catch (const std::exception& error) {
    return fail(error, false);
  }
}
