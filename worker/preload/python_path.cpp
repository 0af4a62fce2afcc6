// Preloaded into every process of a measured job. Launch scripts often set PYTHONPATH anew, and
// this puts the hook's folder back in front before Python reads it.
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool starts_with_entry(const char* path, const char* folder) {
  const std::size_t length = std::strlen(folder);
  return std::strncmp(path, folder, length) == 0 && (path[length] == ':' || path[length] == '\0');
}

[[gnu::constructor]] void restore_python_path() {
  const char* folder = std::getenv("PARORCH_HOOK_FOLDER");
  const char* path = std::getenv("PYTHONPATH");
  if (folder == nullptr) return;
  if (path == nullptr || *path == '\0') {
    setenv("PYTHONPATH", folder, 1);
  } else if (char* joined = nullptr;
             !starts_with_entry(path, folder) && asprintf(&joined, "%s:%s", folder, path) > 0) {
    setenv("PYTHONPATH", joined, 1);
    std::free(joined);
  }
}

}  // namespace
