#include "verify/formats/files/zip.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "reference/tensor/error.h"

// Offsets within records are those of PKWARE's APPNOTE, section 4.3.
namespace fla_verify {
namespace {

constexpr uint64_t kBlock = 1 << 16;
constexpr uint64_t kInZip64 = 0xffffffff;  // stands for a value that the zip64 record holds
constexpr uint64_t kStored = 0, kDeflated = 8;
constexpr uint64_t kBestDeflateRatio = 1032;

InputError damaged(const std::string& problem) {
  return {problem, "the zip archive is truncated or damaged.", "save or copy it again, and let that finish."};
}

struct Member {
  std::string name;
  uint64_t flags = 0, method = 0, crc = 0, packed = 0, size = 0, header = 0;
};

// Yields a member's bytes in order.
class Unpacker {
 public:
  Unpacker(Source packed, bool deflated) : packed_(std::move(packed)), deflated_(deflated) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Unpacker() { inflateEnd(&stream_); }
  Unpacker(const Unpacker&) = delete;
  Unpacker& operator=(const Unpacker&) = delete;

  uint64_t position() const { return position_; }
  uint64_t crc() const { return crc_; }

  void next(std::span<std::byte> into) {
    if (!deflated_) packed_.read(position_, into);
    for (uint64_t at = 0; deflated_ && at < into.size(); at += kBlock) {
      inflate_into(into.subspan(at, std::min(kBlock, into.size() - at)));
    }
    crc_ = crc32_z(crc_, reinterpret_cast<const Bytef*>(into.data()), into.size());
    position_ += into.size();
  }

 private:
  void inflate_into(std::span<std::byte> into) {
    stream_.next_out = reinterpret_cast<Bytef*>(into.data());
    stream_.avail_out = into.size();
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        input_ = packed_.text(taken_, std::min(kBlock, packed_.size() - taken_));
        taken_ += input_.size();
        stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
        stream_.avail_in = input_.size();
      }
      if (inflate(&stream_, Z_NO_FLUSH) != Z_OK && stream_.avail_out > 0)
        throw damaged("it cannot be unpacked");
    }
  }

  Source packed_;
  bool deflated_;
  z_stream stream_ = {};
  std::string input_;
  uint64_t taken_ = 0, position_ = 0, crc_ = 0;
};

// A read goes on from the last one where it can. The checksum is verified by a read that reaches the end.
Source unpacked(const Member& member, const Source& packed) {
  const auto cursor = std::make_shared<std::unique_ptr<Unpacker>>();
  return {member.size, [=](uint64_t offset, std::span<std::byte> into) {
            std::unique_ptr<Unpacker> unpacker = std::move(*cursor);
            if (!unpacker || unpacker->position() > offset) {
              unpacker = std::make_unique<Unpacker>(packed, member.method == kDeflated);
            }
            for (std::vector<std::byte> skipped; unpacker->position() < offset; unpacker->next(skipped)) {
              skipped.resize(std::min(kBlock, offset - unpacker->position()));
            }
            unpacker->next(into);
            if (unpacker->position() == member.size && unpacker->crc() != member.crc) {
              throw damaged("its checksum is wrong");
            }
            if (unpacker->position() > kBlock) *cursor = std::move(unpacker);
          }};
}

Source central_directory(const Source& archive) {
  const uint64_t tail = std::min<uint64_t>(archive.size(), 22 + 0xffff);
  const std::size_t found = archive.text(archive.size() - tail, tail).rfind("PK\5\6");
  if (found == std::string::npos) throw damaged("the archive's list of files is missing");
  const uint64_t end = archive.size() - tail + found;
  if (end < 20 || archive.text(end - 20, 4) != "PK\6\7") {
    return archive.part(archive.little_endian(end + 16, 4), archive.little_endian(end + 12, 4));
  }
  const Source end64 = archive.part(archive.little_endian(end - 12, 8), 56);
  return archive.part(end64.little_endian(48, 8), end64.little_endian(40, 8));
}

void read_zip64_sizes(const Source& extra, Member& member) {
  for (uint64_t at = 0; at + 4 <= extra.size(); at += 4 + extra.little_endian(at + 2, 2)) {
    if (extra.little_endian(at, 2) != 1) continue;
    uint64_t next = at + 4;
    for (uint64_t* value : {&member.size, &member.packed, &member.header}) {
      if (*value == kInZip64) *value = extra.little_endian(std::exchange(next, next + 8), 8);
    }
  }
}

std::vector<Member> members_of(const Source& archive) {
  const Source stored = central_directory(archive);
  const Source directory = Source::of_bytes(stored.text(0, stored.size()));
  std::vector<Member> members;
  for (uint64_t at = 0; at < directory.size();) {
    if (directory.text(at, 4) != "PK\1\2") throw damaged("the archive's list of files cannot be read");
    const auto field = [&](uint64_t offset, int bytes) {
      return directory.little_endian(at + offset, bytes);
    };
    const uint64_t name = field(28, 2), extra = field(30, 2), comment = field(32, 2);
    members.push_back({directory.text(at + 46, name), field(8, 2), field(10, 2), field(16, 4), field(20, 4),
                       field(24, 4), field(42, 4)});
    read_zip64_sizes(directory.part(at + 46 + name, extra), members.back());
    at += 46 + name + extra + comment;
  }
  return members;
}

Source packed_bytes(const Source& archive, const Member& member) {
  if ((member.flags & 1) != 0 || (member.method != kStored && member.method != kDeflated)) {
    throw InputError(fmt::format("'{}' cannot be unpacked", member.name),
                     "it is encrypted, or compressed by another method than deflate.",
                     "unpack the archive, and name the folder.");
  }
  const Source header = archive.part(member.header, 30);
  Source packed = archive.part(member.header + 30 + header.little_endian(26, 2) + header.little_endian(28, 2),
                               member.packed);
  if (member.size > member.packed * (member.method == kStored ? 1 : kBestDeflateRatio)) {
    throw damaged(
        fmt::format("'{}' claims {} bytes, packed into {}", member.name, member.size, member.packed));
  }
  return packed;
}

}  // namespace

Sources list_zip(const Source& archive) {
  Sources files;
  uint64_t total = 0;
  for (Member& member : members_of(archive)) {
    std::ranges::replace(member.name, '\\', '/');
    if (member.name.ends_with('/')) continue;
    const Source packed = packed_bytes(archive, member);
    total += packed.size();
    if (total > archive.size()) throw damaged("the archive's files share bytes");
    files.insert_or_assign(member.name, unpacked(member, packed));
  }
  return files;
}

}  // namespace fla_verify
