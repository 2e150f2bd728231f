#include "tools/cli/campaign_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <charconv>
#include <random>
#include <set>

#include "reference/tensor/error.h"
#include "verify/execute/installation.h"
#include "verify/formats/files/io.h"
#include "verify/report/formats.h"

namespace fla_verify::cli {
namespace {

namespace fs = std::filesystem;

// It holds the seed and the identity, and is renamed when every shard is in.
constexpr const char *kUnfinished = "unfinished.txt", *kFinished = "finished.txt";
constexpr int64_t kFreshSeeds = 1'000'000;

std::set<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, ignored), fs::directory_iterator()};
}

}  // namespace

CampaignFolder::CampaignFolder(const fs::path& root, const std::string& identity, std::optional<int64_t> seed,
                               int64_t shards)
    : shards_(shards) {
  make_folder(root);
  for (const fs::path& folder : entries_of(root)) {
    if (resume(folder, identity, seed)) return;
  }
  std::error_code error;
  for (int number = 1; path_.empty() || !(fs::create_directory(path_, error) || error); ++number) {
    path_ = root / fmt::format("{:04}", number);
  }
  seed_ = seed.value_or(std::random_device()() % kFreshSeeds);
  lock(path_);
  write_file(path_ / kUnfinished, fmt::format("{}\n{}", seed_, identity));
}

CampaignFolder::~CampaignFolder() { close(lock_); }

bool CampaignFolder::resume(const fs::path& folder, const std::string& identity,
                            std::optional<int64_t> seed) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / kUnfinished, ignored)) return false;
  const std::string text = read_text(folder / kUnfinished);
  std::from_chars(text.data(), text.data() + text.size(), seed_);
  if (text != fmt::format("{}\n{}", seed.value_or(seed_), identity) || !lock(folder)) return false;
  path_ = folder;
  return true;
}

// A file system without locks grants it.
bool CampaignFolder::lock(const fs::path& folder) {
  if (lock_ >= 0) close(lock_);
  lock_ = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  return flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

fs::path CampaignFolder::file_of(int64_t shard) const {
  return path_ / fmt::format("shard-{:04}.json", shard);
}

CampaignFolder::Saved CampaignFolder::saved() const {
  Saved saved;
  for (int64_t shard = 0; shard < shards_; ++shard) {
    try {
      saved.reports.push_back({file_of(shard), read_report(file_of(shard))});
    } catch (const InputError&) {
      saved.missing.push_back(shard);
    }
  }
  return saved;
}

void CampaignFolder::mark_finished() const { fs::rename(path_ / kUnfinished, path_ / kFinished); }

std::string code_stamp(const std::string& implementation) {
  std::set<fs::path> files = entries_of(installed_library(""));
  std::erase_if(files, [](const fs::path& file) {
    return !file.filename().string().starts_with("libfla_") || file.extension() != ".so";
  });
  files.insert({installed_program(), implementation, implementation.substr(0, implementation.rfind(':'))});
  std::string stamp;
  for (const fs::path& file : files) {
    std::error_code ignored;
    if (!fs::is_regular_file(file, ignored)) continue;
    stamp += fmt::format("{} {} {}\n", file.filename().string(), fs::file_size(file, ignored),
                         fs::last_write_time(file, ignored).time_since_epoch().count());
  }
  return stamp;
}

}  // namespace fla_verify::cli
