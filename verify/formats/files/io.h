// Reading and writing files. Every failure is an InputError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace fla_verify {

// Bytes that are fetched on demand: a file, or a member of an archive. A reader checks what a header
// claims against size() before it takes any memory.
class Source {
 public:
  using Reader = std::function<void(uint64_t offset, std::span<std::byte> into)>;

  Source(uint64_t size, Reader reader) : size_(size), reader_(std::move(reader)) {}
  static Source of_file(const std::filesystem::path& path);

  uint64_t size() const { return size_; }
  const std::filesystem::path& path() const { return path_; }  // empty unless it is a whole file
  void require(uint64_t offset, uint64_t count) const;         // throws if that range is not all there
  void read(uint64_t offset, std::span<std::byte> into) const;
  std::string text(uint64_t offset, uint64_t count) const;
  uint64_t little_endian(uint64_t offset, int bytes) const;
  Source part(uint64_t offset, uint64_t count) const;

 private:
  uint64_t size_;
  Reader reader_;
  std::filesystem::path path_;
};

// By relative path, with "/" between folders: the files of a folder or an archive.
using Sources = std::map<std::string, Source, std::less<>>;

// Text as UTF-8 with no byte-order mark. UTF-16, which Windows shells write, is converted.
std::string decode_text(std::string bytes);
std::string read_text(const std::filesystem::path& path);

// A file that appears whole, at commit(), or not at all. Devices and pipes are written directly.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view text);
  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  std::filesystem::path path_, target_, temporary_;
  int descriptor_ = -1;
};

void write_file(const std::filesystem::path& path, std::string_view text);

// Whether writing there would replace any bytes. A device or a pipe has none.
bool has_content(const std::filesystem::path& path);

// Throws what writing would, and leaves nothing behind: for use before a long run.
void check_writable(const std::filesystem::path& path);

// Creates the folder and its parents where they are missing.
void make_folder(const std::filesystem::path& path);

}  // namespace fla_verify
