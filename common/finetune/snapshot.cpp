#include "common/finetune/snapshot.hpp"

#include <fmt/format.h>

#include <set>
#include <sstream>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/parse_number.hpp"
#include "common/data/safetensors.hpp"
#include "common/finetune/new_folder.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

constexpr int kSchema = 1;
constexpr const char* kManifest = "checkpoint.json";
constexpr const char* kRankChecksums = "rank_crc32";
constexpr const char* kOwnChecksum = "crc32";
constexpr std::string_view kPrefix = "step-";
constexpr const char* kRemedy = "restore it from a copy, or start again with --fresh";

InputError wrong_checksum(const fs::path& file) {
  return InputError(
      fmt::format("{} is damaged: its checksum is wrong; {}", file.string(), kRemedy));
}

/// By step.
std::map<int, fs::path> snapshots_in(const fs::path& checkpoints) {
  std::map<int, fs::path> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoints, absent)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    const int step = leading_number(name.substr(kPrefix.size()), 0);
    // Another program's step-N must never be removed as one of ours.
    const bool ours = fs::exists(entry.path() / kManifest, absent) ||
                      fs::exists(entry.path() / rank_file_name(0), absent);
    if (ours && entry.path() == snapshot_folder(checkpoints, step)) found[step] = entry.path();
  }
  return found;
}

/// Of `count` elements from the start of `place`, those in the `columns` of one row of the whole.
Range elements_in(const Placement& place, std::int64_t count, std::int64_t row, Range columns) {
  const Range own = columns.within({place.column, place.column + place.block_columns});
  std::int64_t down = row - place.row;
  if (place.run_rows > 0) {
    if (down < 0 || down % place.run_stride >= place.run_rows) return {};
    down = down / place.run_stride * place.run_rows + down % place.run_stride;
  }
  const std::int64_t start = down * place.block_columns;
  return Range{start + own.begin, start + own.end}.within({place.first, place.first + count});
}

}  // namespace

Json describe(const History& history) {
  return {{"checkpoint_schema", kSchema}, {"step", history.step},
          {"finished", history.finished}, {"settings", history.settings},
          {"held_out", history.held_out}, {"loss", history.loss}};
}

History read_history(const fs::path& file) {
  try {
    const Json json = read_json_file(file);
    if (const int schema = json.at("checkpoint_schema"); schema > kSchema) {
      throw std::range_error(fmt::format(
          "{} has checkpoint_schema {}, and this parorch reads up to {}; use a later release",
          file.string(), schema, kSchema));
    }
    History history{json.at("settings"), json.at("step"), json.at("finished"), json.at("loss"),
                    json.at("held_out")};
    if (!history.settings.is_object() || history.step != std::ssize(history.loss) ||
        !history.held_out.is_array()) {
      throw InputError(file.string() + " contradicts itself");
    }
    return history;
  } catch (const std::range_error& error) {
    throw InputError(error.what());
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; {}", error.what(), kRemedy));
  } catch (const Json::exception& error) {
    throw InputError(fmt::format("{} is damaged ({}); {}", file.string(), error.what(), kRemedy));
  }
}

std::string Slice::stored_name() const {
  std::string text = fmt::format("{} {} {} {} {} {}", name, placement.columns, placement.row,
                                 placement.column, placement.block_columns, placement.first);
  if (placement.run_rows > 0)
    text += fmt::format(" {} {}", placement.run_rows, placement.run_stride);
  return text;
}

fs::path snapshot_folder(const fs::path& checkpoints, int step) {
  return checkpoints / fmt::format("{}{}", kPrefix, step);
}

std::string rank_file_name(int rank) { return fmt::format("rank{}.safetensors", rank); }

std::optional<fs::path> latest_snapshot(const fs::path& checkpoints) {
  const auto found = snapshots_in(checkpoints);
  if (found.empty()) return std::nullopt;
  return found.rbegin()->second;
}

void commit_snapshot(const fs::path& checkpoints, const History& history,
                     const std::vector<Json>& checksums_by_rank) {
  const fs::path folder = snapshot_folder(checkpoints, history.step);
  Json manifest = describe(history);
  manifest["ranks"] = checksums_by_rank.size();
  manifest[kRankChecksums] = checksums_by_rank;
  const std::uint32_t own = crc32_of(manifest.dump());
  manifest[kOwnChecksum] = own;
  write_file(draft_of(folder) / kManifest, manifest.dump() + "\n");
  commit_draft(folder);
  for (const auto& [step, earlier] : snapshots_in(checkpoints)) {
    if (step < history.step) remove_whole(earlier);
  }
}

void tidy_snapshots(const fs::path& checkpoints) {
  const auto latest = latest_snapshot(checkpoints);
  for (const auto& [step, folder] : snapshots_in(checkpoints)) {
    if (folder != latest) remove_whole(folder);
  }
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoints, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(".step-") && name.ends_with(".partial")) fs::remove_all(entry.path());
  }
}

Snapshot::Snapshot(const fs::path& folder)
    : folder_(folder), history_(read_history(folder / kManifest)) {
  Json manifest = read_json_file(folder / kManifest);
  checksums_ = manifest.value(kRankChecksums, Json());
  const Json own = manifest.value(kOwnChecksum, Json());
  manifest.erase(kOwnChecksum);
  if ((!own.is_null() || !checksums_.is_null()) && own != crc32_of(manifest.dump()))
    throw wrong_checksum(folder / kManifest);
  const Json ranks = manifest.value("ranks", Json());
  for (int rank = 0; rank == 0 || (ranks.is_number() && rank < ranks); ++rank)
    add_file(folder / rank_file_name(rank));
}

void Snapshot::verify(int reader, int readers, const std::function<void()>& tick) const {
  constexpr std::size_t kChunkBytes = std::size_t{16} << 20U;
  for (std::size_t rank = reader; rank < checksums_.size(); rank += readers) {
    const MappedFile& file = files_.at(rank);
    std::uint32_t crc = 0;
    for (std::size_t at = 0; at < file.bytes().size(); at += kChunkBytes) {
      crc = crc32_of(file.bytes().substr(at, kChunkBytes), crc);
      file.release_pages();
      tick();
    }
    if (checksums_.at(rank) != crc) throw wrong_checksum(file.path());
  }
}

void Snapshot::add_file(const fs::path& path) {
  if (std::error_code absent; !fs::exists(path, absent))
    throw InputError(fmt::format("{} is missing; {}", path.string(), kRemedy));
  for (const StoredTensor& tensor : read_safetensors(files_.emplace_back(path), kRemedy)) {
    Stored stored{.count = std::ssize(tensor.bytes) / 4,
                  .data = tensor.bytes.data(),
                  .file = files_.size() - 1};
    Placement& place = stored.placement;
    std::string name;
    std::istringstream words(tensor.name);
    words >> name >> place.columns >> place.row >> place.column >> place.block_columns >>
        place.first;
    if (!words.eof()) words >> place.run_rows >> place.run_stride;
    const bool small = std::max({place.columns, place.row, place.column, place.block_columns,
                                 place.run_stride}) < std::int64_t{1} << 31U &&
                       place.first < std::int64_t{1} << 62U;
    if (!words || tensor.type != "F32" || !small || place.block_columns < 1 ||
        std::min({place.row, place.column, place.first, place.run_rows}) < 0 ||
        place.run_stride < place.run_rows) {
      throw InputError(
          fmt::format("{} has the unknown tensor \"{}\"; {}", path.string(), tensor.name, kRemedy));
    }
    tensors_[name].push_back(stored);
  }
}

void Snapshot::read(const Slice& slice, std::int64_t first, std::span<float> values) const {
  const auto found = tensors_.find(slice.name);
  const Placement& place = slice.placement;
  std::set<std::size_t> touched;
  for (std::int64_t i = 0; i < std::ssize(values);) {
    // The rest of this row, as far as one stored slice has it.
    const std::int64_t index = place.whole_index(first + i);
    const std::int64_t column = index % place.columns;
    const Range columns{column,
                        column + std::min(std::ssize(values) - i, place.run_from(first + i))};
    Range run;
    for (std::size_t s = 0; found != tensors_.end() && s < found->second.size(); ++s) {
      const Stored& stored = found->second[s];
      const Range part =
          elements_in(stored.placement, stored.count, index / place.columns, columns);
      if (part.size() == 0 || stored.placement.whole_index(part.begin) != index) continue;
      run = part;
      std::memcpy(&values[i], stored.data + run.begin * sizeof(float), run.size() * sizeof(float));
      touched.insert(stored.file);
      break;
    }
    if (run.size() == 0) {
      throw InputError(fmt::format("{} lacks element {} of {}; {}", folder_.string(), index,
                                   slice.name, kRemedy));
    }
    i += run.size();
  }
  for (const std::size_t file : touched) files_[file].release_pages();
}

}  // namespace parorch
