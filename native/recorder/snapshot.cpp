#include "recorder/snapshot.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>
#include <vector>

#include "format.h"
#include "recorder/file.h"

namespace marey {
namespace {

constexpr int kMostReadsOfKept = 50;
constexpr int kMostAttempts = 5;

[[noreturn]] void fail(int error) { throw std::system_error(error, std::generic_category()); }

struct Listed {
  off_t offset;
  ChunkHeader header;
};

class Copier {
 public:
  Copier(int source, int target) : source_(source), target_(target) {}

  // Returns false if the ring went all the way round meanwhile.
  bool copy(uint32_t sealed_from_ms, std::string_view note);

 private:
  FileHeader read_header() const;
  bool read_chunk_header(off_t offset, ChunkHeader& header) const;
  std::vector<Listed> list() const;
  bool read_chunk(const Listed& chunk, std::string& bytes) const;
  std::vector<std::string> read_kept() const;
  void append(std::string_view bytes);
  void append_note(std::string_view note, const Status& status);

  const int source_, target_;
  size_t chunk_size_ = 0;
  uint64_t blocks_ = 1;
};

FileHeader Copier::read_header() const {
  FileHeader header{}, earlier{};
  for (int attempt = 0; attempt < 100; ++attempt) {  // The writer may change it under a read.
    earlier = header;
    if (pread(source_, &header, sizeof header, 0) != sizeof header) fail(EBADMSG);
    if (std::memcmp(&header, &earlier, sizeof header) == 0) break;
  }
  const bool has_sane_size = header.chunk_size >= 4096 && header.chunk_size <= 1 << 24;
  if (std::memcmp(header.magic, kFileMagic, 8) != 0 || !has_sane_size) fail(EBADMSG);
  return header;
}

bool Copier::read_chunk_header(off_t offset, ChunkHeader& header) const {
  return pread(source_, &header, sizeof header, offset) == sizeof header &&
         header.magic == kChunkMagic && header.committed >= sizeof header &&
         header.committed <= chunk_size_;
}

std::vector<Listed> Copier::list() const {
  struct stat file{};
  if (fstat(source_, &file) != 0) fail(errno);
  std::vector<Listed> chunks;
  for (off_t offset = chunk_size_; offset < file.st_size; offset += chunk_size_) {
    if (ChunkHeader header; read_chunk_header(offset, header)) chunks.push_back({offset, header});
  }
  return chunks;
}

// False if the ring took the chunk before the read was over.
bool Copier::read_chunk(const Listed& chunk, std::string& bytes) const {
  ChunkHeader before, after;
  if (!read_chunk_header(chunk.offset, before)) return false;
  bytes.resize(before.committed);
  if (pread(source_, bytes.data(), bytes.size(), chunk.offset) != before.committed) return false;
  std::memcpy(bytes.data(), &before, sizeof before);
  const uint64_t sequence = chunk.header.sequence;
  return before.sequence == sequence && read_chunk_header(chunk.offset, after) &&
         after.sequence == sequence;
}

// The writer moves these as it compacts them, so they count only if none has moved meanwhile.
std::vector<std::string> Copier::read_kept() const {
  const auto list_kept = [this] {
    std::vector<Listed> chunks = list();
    const auto is_other = [](const Listed& each) { return each.header.kind != ChunkKind::kKept; };
    chunks.erase(std::remove_if(chunks.begin(), chunks.end(), is_other), chunks.end());
    return chunks;
  };
  const auto is_same = [](const Listed& left, const Listed& right) {
    return left.header.sequence == right.header.sequence;
  };
  std::vector<std::string> best;
  std::vector<Listed> listed = list_kept();
  for (int attempt = 0; attempt < kMostReadsOfKept; ++attempt) {
    std::vector<std::string> copies;
    for (const Listed& chunk : listed) {
      if (std::string bytes; read_chunk(chunk, bytes)) copies.push_back(std::move(bytes));
    }
    const std::vector<Listed> before = std::exchange(listed, list_kept());
    const bool is_whole = !copies.empty() && copies.size() == before.size();
    if (is_whole) best = std::move(copies);
    if (is_whole &&
        std::equal(before.begin(), before.end(), listed.begin(), listed.end(), is_same)) {
      break;
    }
  }
  return best;
}

void write_all(int target, std::string_view bytes, off_t offset) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(target, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno != EINTR) fail(errno);
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
    offset += std::max<ssize_t>(count, 0);
  }
}

void Copier::append(std::string_view bytes) { write_all(target_, bytes, blocks_++ * chunk_size_); }

void Copier::append_note(std::string_view note, const Status& status) {
  const size_t size = sizeof(Record) + padded(note.size());
  if (sizeof(ChunkHeader) + size > std::min<size_t>(chunk_size_, 16 << 10)) fail(EMSGSIZE);
  std::string bytes(sizeof(ChunkHeader) + size, '\0');
  const ChunkHeader header{
      kChunkMagic, ChunkKind::kKept, 1, UINT64_MAX, static_cast<uint32_t>(bytes.size()),
      0,           status.latest};
  const Record record{Record::make_head(RecordKind::kNote, size), UINT32_MAX, note.size() << 32};
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(bytes.data() + sizeof header, &record, sizeof record);
  note.copy(bytes.data() + sizeof header + sizeof record, note.size());
  append(bytes);
}

bool Copier::copy(uint32_t sealed_from_ms, std::string_view note) {
  FileHeader header = read_header();
  Status status = header.status[header.status_serial % 2];
  chunk_size_ = header.chunk_size;
  std::vector<Listed> chunks = list();
  // Newest first: the ring takes the oldest, so each thread keeps an unbroken run of its records.
  std::sort(chunks.begin(), chunks.end(), [](const Listed& left, const Listed& right) {
    return left.header.sequence > right.header.sequence;
  });
  std::string bytes;
  uint64_t oldest_ticks = status.latest.ticks;
  for (const Listed& chunk : chunks) {
    const ChunkHeader& listed = chunk.header;
    const bool is_early = listed.sealed && listed.sealed_ms < sealed_from_ms;
    if (listed.kind == ChunkKind::kKept || listed.sequence >= status.next_sequence || is_early) {
      continue;
    }
    if (read_chunk(chunk, bytes)) {
      append(bytes);
      oldest_ticks = listed.opened.ticks;
    } else {
      status.overwritten_until_ticks = std::max(status.overwritten_until_ticks, oldest_ticks);
    }
  }
  // Last, so that they hold what was rescued from the chunks that we were too late for.
  for (const std::string& kept : read_kept()) append(kept);
  if (!note.empty()) append_note(note, status);

  const FileHeader after = read_header();
  const Status& now = after.status[after.status_serial % 2];
  status.events_overwritten = now.events_overwritten;
  status.chunks_used = blocks_;
  header.status[0] = header.status[1] = status;
  write_all(target_, {reinterpret_cast<const char*>(&header), sizeof header}, 0);
  if (ftruncate(target_, blocks_ * chunk_size_) != 0) fail(errno);
  return now.next_sequence - status.next_sequence < now.chunks_used * 3 / 4 + 1;
}

}  // namespace

void copy_snapshot(int source, int target, uint32_t sealed_from_ms, std::string_view note) {
  for (int attempt = 1; !Copier(source, target).copy(sealed_from_ms, note); ++attempt) {
    if (attempt == kMostAttempts) return;
    if (ftruncate(target, 0) != 0) fail(errno);
  }
}

void write_snapshot(const std::string& source, const std::string& target, std::string_view note) {
  const size_t name = target.rfind('/') + 1;
  const std::string temporary = target.substr(0, name) + "." + target.substr(name) + ".tmp";
  try {
    File from(source, O_RDONLY), to(temporary, O_RDWR | O_CREAT | O_TRUNC);
    copy_snapshot(from.descriptor(), to.descriptor(), 0, note);
    if (rename(temporary.c_str(), target.c_str()) != 0) fail(errno);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
}

}  // namespace marey
