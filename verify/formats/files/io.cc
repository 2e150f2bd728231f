#include "verify/formats/files/io.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "reference/tensor/error.h"

namespace fla_verify {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

InputError unreadable(const std::string& cause) {
  return {"the file cannot be read", cause, "check the path, and that you may read it."};
}

InputError unwritable(const fs::path& path, const std::string& cause) {
  return {fmt::format("'{}' cannot be written", path.string()), cause,
          "name a file in a folder that exists, that you may write in and that has room."};
}

bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored)) || path == "/dev/stdout" || path == "/dev/stderr" ||
         path.parent_path() == "/dev/fd" || path.parent_path() == "/proc/self/fd";
}

std::string from_utf16(std::string bytes, const char* encoding) {
  std::string text(bytes.size() * 2, '\0');
  char *in = bytes.data(), *out = text.data();
  std::size_t in_left = bytes.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (converter != reinterpret_cast<iconv_t>(-1)) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left > 0) {
    throw InputError("the text cannot be decoded", "it starts as UTF-16 and does not go on so.",
                     "save it as UTF-8.");
  }
  text.resize(text.size() - out_left);
  return text;
}

}  // namespace

Source Source::of_file(const fs::path& path) {
  if (access(path.c_str(), R_OK) != 0) throw unreadable(last_error() + ".");
  if (!fs::is_regular_file(path))
    throw InputError("this is not a regular file", "it is a folder, a pipe or a device.",
                     "name a file on disk.");
  // Opened for each read, so that a folder of many files holds no descriptors.
  const auto read = [path](uint64_t offset, std::span<std::byte> into) {
    std::ifstream file(path, std::ios::binary);
    file.seekg(static_cast<std::streamoff>(offset));
    if (!file.read(reinterpret_cast<char*>(into.data()), std::ssize(into)))
      throw unreadable("it changed or failed while it was being read.");
  };
  Source source(fs::file_size(path), read);
  source.path_ = path;
  return source;
}

void Source::require(uint64_t offset, uint64_t count) const {
  if (offset <= size_ && count <= size_ - offset) return;
  throw InputError(
      fmt::format("{} bytes are expected at offset {}, but there are {} in all", count, offset, size_),
      "the file is truncated, or its header is damaged.", "save or copy it again, and let that finish.");
}

void Source::read(uint64_t offset, std::span<std::byte> into) const {
  require(offset, into.size());
  if (!into.empty()) reader_(offset, into);
}

std::string Source::text(uint64_t offset, uint64_t count) const {
  require(offset, count);
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

uint64_t Source::little_endian(uint64_t offset, int bytes) const {
  uint64_t value = 0;
  read(offset, std::as_writable_bytes(std::span(&value, 1)).first(bytes));
  return value;
}

Source Source::part(uint64_t offset, uint64_t count) const {
  require(offset, count);
  return {count,
          [whole = reader_, offset](uint64_t at, std::span<std::byte> into) { whole(offset + at, into); }};
}

std::string decode_text(std::string bytes) {
  if (bytes.starts_with("\xff\xfe")) return from_utf16(bytes.substr(2), "UTF-16LE");
  if (bytes.starts_with("\xfe\xff")) return from_utf16(bytes.substr(2), "UTF-16BE");
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  return bytes;
}

std::string read_text(const fs::path& path) try {
  const Source source = Source::of_file(path);
  return decode_text(source.text(0, source.size()));
} catch (const InputError& error) {
  throw error.within(path.string());
}

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  if (!path_.has_filename() || fs::is_directory(path_, error)) throw unwritable(path_, "it names a folder.");
  if (is_stream(path_)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  } else {
    target_ = fs::weakly_canonical(path_, error);  // a link keeps pointing at the new file
    if (error) throw unwritable(path_, error.message() + ".");
    // Renaming would replace even a file that its owner has made read-only.
    if (access(target_.c_str(), W_OK) != 0 && errno == EACCES) throw unwritable(path_, last_error() + ".");
    static std::atomic<int> count = 0;
    do {
      temporary_ = target_.parent_path() / fmt::format(".fla-verify-{}-{}.tmp", getpid(), count++);
      descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (descriptor_ < 0 && errno == EEXIST);
  }
  if (descriptor_ < 0) throw unwritable(path_, last_error() + ".");
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view text) { write(std::as_bytes(std::span(text))); }

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) throw unwritable(path_, last_error() + ".");
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
}

void AtomicFile::commit() {
  if (temporary_.empty()) return;
  struct stat old = {};
  if (stat(target_.c_str(), &old) == 0) fchmod(descriptor_, old.st_mode & 0777);
  if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), target_.c_str()) != 0) {
    throw unwritable(path_, last_error() + ".");
  }
  temporary_.clear();
}

void write_file(const fs::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

bool has_content(const fs::path& path) {
  std::error_code error;
  return !is_stream(path) && fs::file_size(path, error) > 0 && !error;
}

void check_writable(const fs::path& path) {
  if (is_stream(path)) return;  // opening and closing a pipe would end its reader
  const AtomicFile trial(path);
}

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return;
  throw InputError(fmt::format("the folder '{}' cannot be made", path.string()), error.message() + ".",
                   "name a folder in a place where you may write.");
}

}  // namespace fla_verify
