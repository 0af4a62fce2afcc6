#include "orchestrator/finetune/data.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/data/mapped_file.hpp"
#include "common/hub/cache.hpp"
#include "orchestrator/host/capture.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {

namespace fs = std::filesystem;

fs::path tokens_of_data(Console& console, const FinetuneRequest& request, const fs::path& model,
                        int seq) {
  constexpr double kDeadlineS = 7 * 24 * 3600;
  const Options& options = request.options;
  std::vector<std::string> command = {"python3", shipped_path("scripts/make_tokens.py"),
                                      fmt::format("--as-finetune={}", seq)};
  if (options.has("--template")) command.push_back("--template=" + options.text("--template"));

  // Some chat templates print today's date, so a resumed run must not make its tokens again.
  std::string identity = joined({command.begin() + 2, command.end()});
  const auto identified = [&](const fs::path& file) {
    identity += " " + hash_text(MappedFile(file).bytes());
    return fs::absolute(file).string();
  };
  for (const char* name : kTokenizerFiles) {
    if (fs::exists(model / name)) identified(model / name);
  }
  if (options.has("--chat-template"))
    command.push_back("--chat-template=" + identified(options.text("--chat-template")));
  command.push_back(fs::absolute(model));
  for (const std::string& file : options.all("--data")) command.push_back(identified(file));
  fs::path tokens = fs::absolute(request.out) / "tokens" / (hash_text(identity) + ".npy");
  if (fs::exists(tokens)) return tokens;

  command.push_back("--output=" + tokens.string());
  console.line("making tokens of " + joined(options.all("--data")));
  const Captured made = capture(command, kDeadlineS);
  if (!made.problem.empty()) throw InputError(made.problem);
  for (const std::string& line : split(made.out, '\n')) console.line(line);
  return tokens;
}

}  // namespace parorch
