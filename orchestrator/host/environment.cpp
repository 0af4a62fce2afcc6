#include "orchestrator/host/environment.hpp"

#include <elf.h>
#include <sys/utsname.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "common/base/text.hpp"

namespace parorch {
namespace {

template <class Header>
bool read_at(std::ifstream& file, std::uint64_t offset, Header& header) {
  file.seekg(static_cast<std::streamoff>(offset));
  return static_cast<bool>(file.read(reinterpret_cast<char*>(&header), sizeof header));
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return value;
}

bool in_slurm_allocation() { return !variable("SLURM_JOB_ID").value_or("").empty(); }

std::string node_name() {
  utsname system{};
  uname(&system);
  return variable("SLURMD_NODENAME").value_or(system.nodename);
}

std::filesystem::path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::string build_id(const std::filesystem::path& program) {
  constexpr std::uint64_t kMostNoteBytes = 1 << 16;
  std::ifstream file(program, std::ios::binary);
  Elf64_Ehdr elf{};
  if (!read_at(file, 0, elf)) return "";
  // The id is one of the notes, and the others are the same in every copy of a build.
  std::string notes;
  Elf64_Phdr segment{};
  for (std::uint64_t i = 0;
       i < elf.e_phnum && read_at(file, elf.e_phoff + i * elf.e_phentsize, segment); ++i) {
    if (segment.p_type != PT_NOTE || segment.p_filesz > kMostNoteBytes) continue;
    std::string note(segment.p_filesz, '\0');
    file.seekg(static_cast<std::streamoff>(segment.p_offset));
    file.read(note.data(), static_cast<std::streamsize>(note.size()));
    notes += note;
  }
  return hash_text(notes);
}

std::filesystem::path installed_path(const std::filesystem::path& relative) {
  return own_program().parent_path().parent_path() / relative;
}

std::filesystem::path shipped_path(const std::filesystem::path& name) {
  return installed_path("share/parorch") / name;
}

}  // namespace parorch
