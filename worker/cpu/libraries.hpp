// Settings that OpenBLAS and OpenMP read once, as they load, which is before main() starts.
#pragma once

namespace parorch::cpu {

/// Puts the ones that are missing into the environment and, if there were any, starts this program
/// afresh. A setting that the user made stays.
void restart_with_library_settings(char** argv);

}  // namespace parorch::cpu
