// The keepers of one Slurm step share srun's standard input and output: each reads all that is
// sent, and srun mixes what they write. It keeps only lines of up to 1,024 bytes whole, so each
// keeper's bytes travel as short lines that name its node.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace parorch {

std::string to_step_lines(std::string_view node, std::string_view bytes);

class StepLineReader {
 public:
  using Sink = std::function<void(std::string_view node, std::string_view bytes)>;

  /// Other lines, such as a site's prolog prints, are skipped.
  void feed(std::string_view bytes, const Sink& sink);

 private:
  std::string pending_;
};

}  // namespace parorch
