// Where a campaign keeps its shards' reports, and how an interrupted one is found again.
#pragma once

#include <dirent.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/campaign/merge.h"

namespace fla_verify {

// One campaign's folder, locked while this lives. Throws InputError.
class CampaignFolder {
 public:
  // Resumes the unfinished campaign under `root` that has this identity, and this seed if one is given. If
  // there is none, starts a new folder: a finished campaign's verdict is never handed out again.
  CampaignFolder(const std::filesystem::path& root, const std::string& identity, std::optional<int64_t> seed,
                 int64_t shards);

  const std::filesystem::path& path() const { return path_; }
  int64_t seed() const { return seed_; }

  // The shards' reports that can be read, and the shards that have none.
  struct Saved {
    std::vector<NamedReport> reports;
    std::vector<int64_t> missing;
  };
  Saved saved() const;

  void mark_finished() const;

 private:
  bool lock();

  std::filesystem::path path_;
  int64_t seed_ = 0, shards_;
  std::unique_ptr<DIR, int (*)(DIR*)> lock_{nullptr, closedir};
};

// Changes when this installation's program or libraries do, or the file that an --impl value names.
std::string code_stamp(const std::string& implementation);

}  // namespace fla_verify
