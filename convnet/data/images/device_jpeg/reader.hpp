// Reads JPEG files into a block of memory, one after another.
#pragma once
#include <memory>
#include <string>

#include "scan.hpp"

#ifndef _WIN32
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace jpeg {

// Holds a scan, and where its data lies. A declined file has no `scan.bytes`.
struct Stored {
  Scan scan;
  size_t address;
};

class File {
 public:
#ifdef _WIN32
  explicit File(const std::string&) {}
  size_t size() const { return 0; }
  bool read(char*, size_t) { return false; }
#else
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  explicit File(const std::string& path)
      : descriptor(path.find('\0') == path.npos ? open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }

  // Returns 0 for anything but a plain file.
  size_t size() const {
    struct stat status;
    return !fstat(descriptor, &status) && S_ISREG(status.st_mode) ? status.st_size : 0;
  }

  bool read(char* to, size_t count) {
    for (ssize_t done; count; to += done, count -= done)
      if ((done = ::read(descriptor, to, count)) <= 0) return false;
    return true;
  }

 private:
  const int descriptor;
#endif
};

class Reader {
 public:
  // Prepares files until the next would not fit in `out`. Each result's address is relative to `out`.
  std::vector<Stored> read(const std::vector<std::string>& paths, u8* out, size_t capacity) {
    std::vector<Stored> results;
    size_t used = 0;
    for (const std::string& path : paths) {
      File file(path);
      const size_t size = file.size();
      if (used && size <= capacity && size + size / 4 + MAX_TABLE_BYTES > capacity - used) break;
      Stored stored{{}, used};
      try {
        if (size <= capacity && load(file, size))
          stored.scan = prepare({{content.get(), size}}, out + used, capacity - used);
      } catch (const Declined&) {
      }
      results.push_back(stored), used += stored.scan.bytes;
    }
    return results;
  }

 private:
  std::unique_ptr<char[]> content;
  size_t content_bytes = 0;

  // Reads the file if it starts as a JPEG does.
  bool load(File& file, size_t size) {
    if (size > content_bytes) content.reset(new char[size + size / 2]), content_bytes = size + size / 2;
    return size >= 2 && file.read(content.get(), 2) && !memcmp(content.get(), "\xFF\xD8", 2) &&
           file.read(content.get() + 2, size - 2);
  }
};

}  // namespace jpeg
