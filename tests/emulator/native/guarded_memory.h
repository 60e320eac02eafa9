// Memory that starts as NaN in every floating-point type, and ends at pages that cannot be touched.
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

namespace emulator {

class GuardedMemory {
 public:
  static constexpr unsigned char kPoison = 0xFF;

  explicit GuardedMemory(size_t bytes, size_t alignment = 16)
      : bytes_(bytes), alignment_(alignment), open_bytes_(round_up(bytes, sysconf(_SC_PAGESIZE))) {
    void* mapping = mmap(nullptr, mapped_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    open_ = static_cast<unsigned char*>(mapping) + kGuardBytes;
    mprotect(open_, open_bytes_, PROT_READ | PROT_WRITE);
    spoil();
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(open_ - kGuardBytes, mapped_bytes()); }

  unsigned char* data() const { return open_ + open_bytes_ - round_up(bytes_, alignment_); }
  size_t size() const { return bytes_; }

  void spoil() { std::memset(open_, kPoison, open_bytes_); }
  void forbid_writes() { mprotect(open_, open_bytes_, PROT_READ); }

  // Whether the rest of the first and last page is as `spoil` left it.
  bool margins_are_intact() const {
    const auto is_poison = [](unsigned char byte) { return byte == kPoison; };
    return std::all_of(open_, data(), is_poison) &&
           std::all_of(data() + bytes_, open_ + open_bytes_, is_poison);
  }

 private:
  static constexpr size_t kGuardBytes = 1 << 24;  // so that a stray row, too, lands in a guard

  static size_t round_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }
  size_t mapped_bytes() const { return open_bytes_ + 2 * kGuardBytes; }

  size_t bytes_, alignment_, open_bytes_;
  unsigned char* open_;
};

inline const char* cause_of_bad_access(const siginfo_t& signal, const void* shared_memory) {
  if (signal.si_code == SI_KERNEL) return "a misaligned or wild access";
  const auto distance =
      static_cast<const char*>(signal.si_addr) - static_cast<const char*>(shared_memory);
  return std::abs(distance) < 1 << 20 ? "an access outside shared memory"
                                      : "an access outside the buffers, or a write to an operand";
}

}  // namespace emulator
