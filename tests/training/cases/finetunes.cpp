#include "tests/training/cases/finetunes.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "tests/support/sweeps.hpp"

namespace parorch::test {
namespace {

namespace fs = std::filesystem;

Json expected() { return Json::parse(read_text("tests/data/finetune/expected.json")); }

void check_close(const Json& got, const Json& wanted, double tolerance) {
  REQUIRE(got.size() == wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i)
    CHECK(got[i].get<double>() == doctest::Approx(wanted[i].get<double>()).epsilon(tolerance));
}

double distance(const std::vector<float>& a, const std::vector<float>& b) {
  REQUIRE(a.size() == b.size());
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - b[i], 2);
  return std::sqrt(sum);
}

}  // namespace

void write_npy(const std::string& path, const std::string& bytes, int item_bytes) {
  std::string header = "{'descr': '<u" + std::to_string(item_bytes) +
                       "', 'fortran_order': False, 'shape': (" +
                       std::to_string(bytes.size() / item_bytes) + ",)}";
  header.resize(118, ' ');
  write_text(path, std::string("\x93NUMPY\x01\x00\x76\x00", 10) + header + bytes);
}

Tuning::Tuning(const std::string& reference, const std::string& backend) : model(reference) {
  const std::string folder = "tests/data/reference/" + reference;
  fs::copy_file(folder + "/tokens.bin", *this / "tokens.bin");
  std::string mask(fs::file_size(*this / "tokens.bin") / 2, 0);
  for (std::size_t i = 0; i < mask.size(); ++i)
    mask[i] = i % 11 >= 4 && (i <= 72 || i > 108) ? 1 : 0;
  write_npy(*this / "tokens.mask.npy", mask);
  usual = Words{"--model", folder, "--tokens", *this / "tokens.bin", "--backend", backend} +
          words_of("--share-gpus --save-dtype fp32 --threads 1 --json") +
          words_of(expected()["flags"]);
}

Words Tuning::command(const std::string& out, const std::string& flags) const {
  return Words{built("parorch"), "finetune", "--out", *this / out} + usual + words_of(flags);
}

Finished Tuning::run(const std::string& out, const std::string& flags) const {
  return Child(command(out, flags)).wait();
}

Json Tuning::record(const std::string& out, const std::string& flags) const {
  const Finished finished = run(out, flags);
  REQUIRE_MESSAGE(finished.exit_code == 0, finished.err);
  return finished.json();
}

std::vector<float> Tuning::weights(const std::string& out) const {
  const std::string bytes = read_text(*this / (out + "/model/model.safetensors"));
  std::uint64_t header = 0;
  REQUIRE(bytes.size() > sizeof header);
  std::memcpy(&header, bytes.data(), sizeof header);
  std::vector<float> values((bytes.size() - sizeof header - header) / sizeof(float));
  std::memcpy(values.data(), &bytes[sizeof header + header], values.size() * sizeof(float));
  return values;
}

void Tuning::check_against_pytorch(const std::string& flags, double tolerance) const {
  INFO(model, " ", flags);
  const Json wanted = expected()["models"][model];
  const Json got = record("out", flags + " --no-shuffle --fresh");
  check_close(got["loss"], wanted["loss"], tolerance);
  check_close(got["grad_norm"], wanted["grad_norm"], 10 * tolerance);
  check_close(column(got["finetune"]["held_out"], "/loss"), wanted["held_out"], tolerance);
}

void Tuning::check_resume(const std::string& shared, const std::string& before,
                          const std::string& after, double tolerance) const {
  INFO(model, " ", shared, ": ", before, ", then ", after);
  const Json alone = record("alone", shared + " " + before + " --fresh");
  const Finished killed =
      run("resumed", shared + " " + before + " --fresh --checkpoint-every 1 --fault kill@0:5");
  REQUIRE_MESSAGE(killed.exit_code == 1, killed.err);
  CHECK(says(killed.err, "to resume from step 5"));
  const Json resumed = record("resumed", shared + " " + after);
  CHECK(resumed["finetune"]["resumed_from"] == 5);
  CHECK(resumed["loss"].size() + 5 == alone["loss"].size());
  CHECK(resumed["finetune"]["held_out"].size() == alone["finetune"]["held_out"].size());
  CHECK_FALSE(fs::exists(*this / "resumed/checkpoints"));

  if (!fs::exists(*this / "original")) record("original", "--lr 0 --min-lr 0 --ranks 1");
  const double moved = distance(weights("alone"), weights("original"));
  REQUIRE(moved > 0.1);
  CHECK(distance(weights("resumed"), weights("alone")) <= tolerance * moved);
}

}  // namespace parorch::test
