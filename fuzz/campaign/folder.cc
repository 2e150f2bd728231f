#include "fuzz/campaign/folder.h"

#include <fmt/format.h>
#include <sys/file.h>

#include <random>
#include <set>

#include "reference/tensor/error.h"
#include "verify/execute/installation.h"
#include "verify/formats/files/io.h"
#include "verify/report/formats.h"
#include "verify/text/split.h"

namespace fla_verify {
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
  std::error_code error;
  for (const fs::path& folder : entries_of(root)) {
    if (!fs::is_regular_file(folder / kUnfinished, error)) continue;
    const std::string text = read_text(folder / kUnfinished);
    seed_ = seed.value_or(parse_number<int64_t>(text.substr(0, text.find('\n'))).value_or(0));
    path_ = folder;
    if (text == fmt::format("{}\n{}", seed_, identity) && lock()) return;
  }
  int number = 0;
  do {
    path_ = root / fmt::format("{:04}", ++number);
  } while (!fs::create_directory(path_, error) && !error);
  seed_ = seed.value_or(std::random_device()() % kFreshSeeds);
  lock();
  write_file(path_ / kUnfinished, fmt::format("{}\n{}", seed_, identity));
}

// A file system without locks grants it.
bool CampaignFolder::lock() {
  lock_.reset(opendir(path_.c_str()));
  return !lock_ || flock(dirfd(lock_.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

CampaignFolder::Saved CampaignFolder::saved() const {
  Saved saved;
  for (int64_t shard = 0; shard < shards_; ++shard) {
    const fs::path file = path_ / fmt::format("shard-{:04}.json", shard);
    try {
      saved.reports.push_back({file, read_report(file)});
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

}  // namespace fla_verify
