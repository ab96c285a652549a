// The host back end's side of `target.h`. A coop is one CPU thread. Ordering comes from acquire and
// release operations, never from fences, which ThreadSanitizer cannot follow.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <vector>

#define EBUF_FN inline
#define EBUF_COLD inline __attribute__((cold))
#define EBUF_UNROLL
#define EBUF_LOOP

#include "floats.h"

namespace ebuf {

constexpr u32 kCoopThreads = 1;

// Each coop is a block of its own.
struct Coop {
  u32 position;
  u32 size;

  u32 index() const { return position; }
  u32 count() const { return size; }
  u32 warp_id() const { return 0; }
  u32 block_coops() const { return 1; }
  u32 block() const { return position; }
  u32 num_blocks() const { return size; }
  bool all_in_block(bool ok) const { return ok; }
  void sync() const {}

  template <class F>
  void each(u32 n, F f) const {
    for (u32 i = 0; i < n; ++i) f(i);
  }

  template <class F>
  void first(F f) const {
    f();
  }

  template <class F>
  bool all(u32 n, F f) const {
    for (u32 i = 0; i < n; ++i) {
      if (!f(i)) return false;
    }
    return true;
  }

  template <class F>
  u32 find(u32 begin, u32 end, F f) const {
    while (begin < end && !f(begin)) ++begin;
    return begin;
  }

  template <class F>
  u64 one(F f) const {
    return f();
  }

  template <class Value, class F>
  u32 scan(u32 n, Value value, F f) const {
    u32 total = 0;
    for (u32 i = 0; i < n; ++i) {
      const u32 own = value(i);
      f(i, total);
      total += own;
    }
    return total;
  }

  template <class F>
  u64 one_in_block(F f) const {
    return f();
  }
};

#ifdef __SANITIZE_THREAD__
// Lets a test show that the sanitizer notices a signal that does not release.
inline bool signals_are_weakened() {
  static const bool weakened = getenv("EBUF_TEST_WEAKEN_SIGNALS") != nullptr;
  return weakened;
}
#else
constexpr bool signals_are_weakened() { return false; }
#endif

// Sequentially consistent, so that a signal and a sleeper's registration cannot miss each other.
inline u64 load_acquire(const u64* word) { return __atomic_load_n(word, __ATOMIC_SEQ_CST); }
inline void store_release(u64* word, u64 value) {
  if (signals_are_weakened()) return __atomic_store_n(word, value, __ATOMIC_RELAXED);
  __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
}

// On a GPU, a kernel's end orders its flags before the next kernel's. On a CPU each flag is a
// release or an acquire instead.
inline u64 load_flag(const u64* word) { return load_acquire(word); }
inline void store_flag(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline void release_next_flags() {}
inline u64 load_local(const u64* word) { return load_acquire(word); }
inline void store_local(u64* word, u64 value) { store_flag(word, value); }

inline void load_flags(const u64* words, u64& first, u64& second) {
  first = load_flag(words);
  second = load_flag(words + 1);
}

inline void acquire_flags(const u64* words, u64& first, u64& second) {
  load_flags(words, first, second);
}

inline void store_flags(u64* words, u64 first, u64 second) {
  store_flag(words, first);
  store_flag(words + 1, second);
}

inline void load_flag_if(bool wanted, const u64* word, u64& value) {
  if (wanted) value = load_flag(word);
}

inline void load_flags_if(bool wanted, const u64* words, u64& first, u64& second) {
  if (wanted) load_flags(words, first, second);
}

inline void store_flag_if(bool wanted, u64* word, u64 value) {
  if (wanted) store_flag(word, value);
}

inline void store_flags_if(bool wanted, u64* words, u64 first, u64 second) {
  if (wanted) store_flags(words, first, second);
}

inline u32 load_byte(const u8* byte) { return __atomic_load_n(byte, __ATOMIC_SEQ_CST); }
inline void store_byte(u8* byte, u32 value) { __atomic_store_n(byte, value, __ATOMIC_RELEASE); }

inline u64 add_acquire(u64* word, u64 value) {
  return __atomic_fetch_add(word, value, __ATOMIC_ACQUIRE);
}

inline u64 add_acq_rel(u64* word, u64 value) {
  return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}

inline u64 add_flag(u64* word, u64 value) { return add_acq_rel(word, value); }
inline u64 add_unordered(u64* word, u64 value) { return add_acq_rel(word, value); }

inline u64 set_flag_bits(u64* word, u64 bits) {
  return __atomic_fetch_or(word, bits, __ATOMIC_ACQ_REL);
}

inline u64 exchange_flag(u64* word, u64 value) {
  return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
}

inline void release_in_device() {}

inline void order_stores_before_loads() {
  u32 barrier = 0;
  __atomic_exchange_n(&barrier, 0, __ATOMIC_SEQ_CST);
}

template <class T>
T& block_shared() {
  thread_local T shared;
  return shared;
}

inline u32 add_in_block(u32* word, u32 value) { return (*word += value) - value; }

inline bool try_take(u64* word, u64 value) {
  u64 free = 0;
  return __atomic_compare_exchange_n(word, &free, value, false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
}

inline u64 now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<u64>(now.tv_sec) * 1000000000 + static_cast<u64>(now.tv_nsec);
}

inline u64 timestamp(const DevComm& dev_comm) { return dev_comm.tracing ? now_ns() : 0; }

inline u32 count_bits(u32 bits) { return __builtin_popcount(bits); }
inline void set_bits(u32* word, u32 bits) { *word |= bits; }

inline u32 launch_id() { return 0; }
inline void prefetch_in_grid(u64, u32) {}
inline void prefetch_in_block(u64, u32) {}
inline void await_previous_kernel() {}
inline void launch_dependents() {}

template <class Entry, class Lead>
const DevComm& enter_block(u64 address, Entry& entry, Lead lead) {
  entry = lead();
  return *reinterpret_cast<const DevComm*>(address);
}

inline DevComm& writable_dev_comm(const DevComm& dev_comm) {
  thread_local std::vector<u64> copy;
  const u64* words = reinterpret_cast<const u64*>(&dev_comm);
  copy.assign(words, reinterpret_cast<const u64*>(dev_comm.peers + dev_comm.num_ranks));
  return *reinterpret_cast<DevComm*>(copy.data());
}

inline void sleep_briefly() { usleep(100); }
inline void trap() { std::abort(); }

constexpr bool kQueuesCalls = false;
constexpr bool kSleeps = true;

// Wakes the threads that sleep on a doorbell. It must match `Doorbell::ring` in Rust.
inline void ring_doorbell(u64 address) {
  Doorbell& bell = *reinterpret_cast<Doorbell*>(address);
  order_stores_before_loads();  // earlier flags are only releases
  if (__atomic_load_n(&bell.sleepers, __ATOMIC_SEQ_CST) == 0) return;
  __atomic_fetch_add(&bell.rings, 1, __ATOMIC_RELAXED);
  syscall(SYS_futex, &bell.rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Spins, then yields, then sleeps on the rank's doorbell. `pause` returns true after each sleep,
// which is short enough that a missed ring delays a wait and never hangs it.
class Backoff {
 public:
  Backoff() = default;
  Backoff(const Backoff&) = delete;
  ~Backoff() {
    if (bell_) __atomic_fetch_sub(&bell_->sleepers, 1, __ATOMIC_RELAXED);
  }

  bool pause(const DevComm& dev_comm) {
    if (polls_ < kSpins + kYields) {
      if (polls_++ < kSpins) {
        relax();
      } else {
        sched_yield();
      }
      return false;
    }
    const bool registered = bell_ != nullptr;
    if (registered) {
      const timespec limit{0, 5000000};
      syscall(SYS_futex, &bell_->rings, FUTEX_WAIT, rings_, &limit, nullptr, 0);
    } else {
      bell_ = reinterpret_cast<Doorbell*>(dev_comm.peers[dev_comm.rank].doorbell);
      __atomic_fetch_add(&bell_->sleepers, 1, __ATOMIC_SEQ_CST);  // pairs with `ring_doorbell`
    }
    // The caller polls once more between this read and the sleep that depends on it.
    rings_ = __atomic_load_n(&bell_->rings, __ATOMIC_SEQ_CST);
    return registered;
  }

 private:
  static constexpr u32 kSpins = 100;
  static constexpr u32 kYields = 100;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Doorbell* bell_ = nullptr;
  u32 rings_ = 0;
  u32 polls_ = 0;
};

}  // namespace ebuf
