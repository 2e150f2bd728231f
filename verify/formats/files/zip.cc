#include <fmt/format.h>
#include <zip.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "reference/tensor/error.h"
#include "verify/formats/files/readers.h"

namespace fla_verify {
namespace {

constexpr uint64_t kBlock = 1 << 16, kBestDeflateRatio = 1032;

InputError damaged_archive(const std::string& problem) {
  return {problem, "the zip archive is truncated or damaged.", "save or copy it again, and let that finish."};
}

// libzip on a Source, which may itself lie in an archive, and which holds no descriptor between reads.
class Archive {
 public:
  explicit Archive(Source source) : source_(std::move(source)) {
    zip_source_t* bytes = zip_source_function_create(serve, this, &error_);
    zip_.reset(zip_open_from_source(bytes, ZIP_RDONLY, &error_));
    if (zip_) return;
    zip_source_free(bytes);
    zip_error_fini(&error_);
    throw damaged_archive("the archive's list of files is missing, or cannot be read");
  }

  zip_t* get() const { return zip_.get(); }

  // A read goes on from the last one where it can. One that reaches the end verifies the checksum.
  void read(const zip_stat_t& member, uint64_t offset, std::span<std::byte> into) {
    auto file = std::move(file_);
    if (!file || index_ != member.index || position_ > offset) {
      index_ = member.index;
      file.reset(zip_fopen_index(get(), index_, 0));
      position_ = 0;
    }
    const auto next = [&](void* to, uint64_t asked, uint64_t expected) {
      if (!file || zip_fread(file.get(), to, asked) != static_cast<int64_t>(expected))
        throw damaged_archive(fmt::format("it cannot be unpacked: {}",
                                          file ? zip_file_strerror(file.get()) : zip_strerror(get())));
      position_ += expected;
    };
    for (std::vector<std::byte> skipped; position_ < offset;
         next(skipped.data(), skipped.size(), skipped.size()))
      skipped.resize(std::min(kBlock, offset - position_));
    next(into.data(), into.size(), into.size());
    if (std::byte beyond{}; position_ == member.size) next(&beyond, 1, 0);
    if (position_ > kBlock && position_ < member.size) file_ = std::move(file);
  }

 private:
  static zip_int64_t serve(void* archive, void* data, zip_uint64_t length, zip_source_cmd_t command) try {
    Archive& self = *static_cast<Archive*>(archive);
    if (command == ZIP_SOURCE_SUPPORTS) return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    if (command == ZIP_SOURCE_ERROR) return zip_error_to_data(&self.error_, data, length);
    if (command == ZIP_SOURCE_TELL) return static_cast<int64_t>(self.offset_);
    if (command == ZIP_SOURCE_STAT)
      *static_cast<zip_stat_t*>(data) = {.valid = ZIP_STAT_SIZE, .size = self.source_.size()};
    if (command == ZIP_SOURCE_SEEK) {
      const int64_t target =
          zip_source_seek_compute_offset(self.offset_, self.source_.size(), data, length, &self.error_);
      if (target < 0) return -1;
      self.offset_ = target;
    }
    if (command != ZIP_SOURCE_READ) return 0;
    length = std::min(length, self.source_.size() - self.offset_);
    self.source_.read(std::exchange(self.offset_, self.offset_ + length),
                      {static_cast<std::byte*>(data), length});
    return static_cast<int64_t>(length);
  } catch (const std::exception&) {
    zip_error_set(&static_cast<Archive*>(archive)->error_, ZIP_ER_READ, EIO);
    return -1;
  }

  Source source_;
  uint64_t offset_ = 0;  // in the source
  zip_error_t error_{};
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip_{nullptr, zip_discard};
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_{nullptr, zip_fclose};  // the member in hand
  uint64_t index_ = 0, position_ = 0;  // which one that is, and how far it has been read
};

}  // namespace

Sources list_zip(const Source& source) {
  const auto archive = std::make_shared<Archive>(source);
  Sources files;
  uint64_t packed = 0;
  for (zip_stat_t member{}; zip_stat_index(archive->get(), member.index, ZIP_FL_ENC_RAW, &member) == 0;
       ++member.index) {
    std::string name = member.name;
    std::ranges::replace(name, '\\', '/');
    if (name.ends_with('/')) continue;
    const bool stored = member.comp_method == ZIP_CM_STORE;
    if (member.encryption_method != ZIP_EM_NONE || (!stored && member.comp_method != ZIP_CM_DEFLATE)) {
      throw InputError(fmt::format("'{}' cannot be unpacked", name),
                       "it is encrypted, or compressed by another method than deflate.",
                       "unpack the archive, and name the folder.");
    }
    if (member.comp_size > source.size() - packed)
      throw damaged_archive("the archive's files share bytes, or lack some");
    packed += member.comp_size;
    if (member.size > member.comp_size * (stored ? 1 : kBestDeflateRatio))
      throw damaged_archive(
          fmt::format("'{}' claims {} bytes, packed into {}", name, member.size, member.comp_size));
    files.insert_or_assign(name, Source(member.size, std::bind_front(&Archive::read, archive, member)));
  }
  return files;
}

}  // namespace fla_verify
