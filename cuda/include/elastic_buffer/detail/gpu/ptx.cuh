// All inline PTX.
#pragma once

#define EBUF_FN __device__ __forceinline__
#define EBUF_COLD inline __device__ __noinline__
#define EBUF_UNROLL _Pragma("unroll")
#define EBUF_LOOP _Pragma("unroll 1")

namespace ebuf {

#define EBUF_LOAD(name, order)                                                       \
  EBUF_FN u64 name(const u64* word) {                                                \
    u64 value;                                                                       \
    asm volatile("ld." order ".u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory"); \
    return value;                                                                    \
  }
#define EBUF_STORE(name, order)                                                    \
  EBUF_FN void name(u64* word, u64 value) {                                        \
    asm volatile("st." order ".u64 [%0], %1;" ::"l"(word), "l"(value) : "memory"); \
  }
#define EBUF_ADD(name, order)                           \
  EBUF_FN u64 name(u64* word, u64 value) {              \
    u64 old;                                            \
    asm volatile("atom." order ".add.u64 %0, [%1], %2;" \
                 : "=l"(old)                            \
                 : "l"(word), "l"(value)                \
                 : "memory");                           \
    return old;                                         \
  }

EBUF_LOAD(load_acquire, "acquire.sys.global")
EBUF_LOAD(load_flag, "relaxed.sys.global")
EBUF_LOAD(load_local, "acquire.gpu.global")
EBUF_STORE(store_release, "release.sys.global")
EBUF_STORE(store_flag, "relaxed.sys.global")
EBUF_STORE(store_local, "release.gpu.global")
EBUF_ADD(add_acquire, "acquire.gpu.global")
EBUF_ADD(add_relaxed, "relaxed.gpu.global")
EBUF_ADD(add_ordered, "acq_rel.gpu.global")

EBUF_FN u64 add_unordered(u64* word, u64 value) { return add_relaxed(word, value); }

// Sets bits of a word on this device, and gives its old value.
EBUF_FN u64 set_flag_bits(u64* word, u64 bits) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(word), "l"(bits)
               : "memory");
  return old;
}

// Replaces a word on this device, and gives its old value.
EBUF_FN u64 exchange_flag(u64* word, u64 value) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(word), "l"(value)
               : "memory");
  return old;
}

// As `release_next_flags`, for one thread and for readers on this device.
EBUF_FN void release_in_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

#undef EBUF_LOAD
#undef EBUF_STORE
#undef EBUF_ADD

// `add_flag` and `add_acq_rel` are for a coop's first thread, whose lane is 0. An address that
// seems to differ by lane keeps the compiler from aggregating the warp's additions, which would
// wait for the result.
EBUF_FN u32 lane_id() {
  u32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}
EBUF_FN u64 add_flag(u64* word, u64 value) { return add_relaxed(word + lane_id(), value); }
EBUF_FN u64 add_acq_rel(u64* word, u64 value) { return add_ordered(word + lane_id(), value); }

// A fence by each thread of the coop. A flag that one of them stores next releases all that came
// before, with what the thread has acquired or seen across a barrier.
EBUF_FN void release_next_flags() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// One thread: keeps its earlier stores ahead of its later loads.
EBUF_FN void order_stores_before_loads() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Replaces 0 with `value`, or returns false.
EBUF_FN bool try_take(u64* word, u64 value) {
  u64 old;
  asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], 0, %2;"
               : "=l"(old)
               : "l"(word), "l"(value)
               : "memory");
  return old == 0;
}

// Two flagged words in one access. Each is atomic; the pair is not.
EBUF_FN void load_flags(const u64* words, u64& first, u64& second) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(words)
               : "memory");
}

EBUF_FN void acquire_flags(const u64* words, u64& first, u64& second) {
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(words)
               : "memory");
}

EBUF_FN void store_flags(u64* words, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(words), "l"(first), "l"(second)
               : "memory");
}

// Predicated accesses. Under a branch instead, each load would wait for the one before.
#define EBUF_IF(access) "{ .reg .pred wanted; setp.ne.u32 wanted, " access "; }"

EBUF_FN void load_flag_if(bool wanted, const u64* word, u64& value) {
  asm volatile(EBUF_IF("%2, 0; @wanted ld.relaxed.sys.global.u64 %0, [%1]")
               : "+l"(value)
               : "l"(word), "r"(u32{wanted})
               : "memory");
}

EBUF_FN void load_flags_if(bool wanted, const u64* words, u64& first, u64& second) {
  asm volatile(EBUF_IF("%3, 0; @wanted ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]")
               : "+l"(first), "+l"(second)
               : "l"(words), "r"(u32{wanted})
               : "memory");
}

EBUF_FN void store_flag_if(bool wanted, u64* word, u64 value) {
  asm volatile(EBUF_IF("%2, 0; @wanted st.relaxed.sys.global.u64 [%0], %1")::"l"(word), "l"(value),
               "r"(u32{wanted})
               : "memory");
}

EBUF_FN void store_flags_if(bool wanted, u64* words, u64 first, u64 second) {
  asm volatile(EBUF_IF("%3, 0; @wanted st.relaxed.sys.global.v2.u64 [%0], {%1, %2}")::"l"(words),
               "l"(first), "l"(second), "r"(u32{wanted})
               : "memory");
}

#undef EBUF_IF

// Flags of one byte.
EBUF_FN u32 load_byte(const u8* byte) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=r"(value) : "l"(byte) : "memory");
  return value;
}

EBUF_FN void store_byte(u8* byte, u32 value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(byte), "r"(value) : "memory");
}

// A load that the compiler cannot put off until its value is needed.
EBUF_FN u64 load_now(const u64* word) {
  u64 value;
  asm volatile("ld.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

EBUF_FN u32 load_now(const u32* word) {
  u32 value;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// Bulk data is read once, so it skips L1. It never takes the non-coherent path: a peer wrote it.
EBUF_FN uint4 load_vector(u64 address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

// How soon the L2 cache may evict the lines of an access.
EBUF_FN u64 cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

EBUF_FN uint4 load_vector(u64 address, u64 policy) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(policy)
               : "memory");
  return v;
}

EBUF_FN void store_vector(u64 address, uint4 v, u64 policy) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(policy)
               : "memory");
}

EBUF_FN void store_vector(u64 address, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// As `__syncthreads`, but the warps may call it from different points in the code.
EBUF_FN void sync_block() { asm volatile("barrier.sync 1;" ::: "memory"); }

EBUF_FN void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A kernel may start before the stream's previous one has ended. Every kernel calls this before it
// touches anything but the `DevComm`.
EBUF_FN void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel take SMs, so call it only when no long wait lies ahead.
EBUF_FN void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Ends all work in the context, so that the CPU's next synchronisation gives an error.
EBUF_FN void trap() { asm volatile("trap;" ::: "memory"); }

EBUF_FN u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Differs between launches that have the same arguments, such as two instances of one graph.
EBUF_FN u32 launch_id() {
  u64 id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return static_cast<u32>(id);
}

EBUF_FN u32 float_bits(float x) { return __float_as_uint(x); }
EBUF_FN float bits_float(u32 bits) { return __uint_as_float(bits); }

EBUF_FN float widen(F16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

EBUF_FN float widen(BF16 x) { return __uint_as_float(u32{x.bits} << 16); }

// Rounds to nearest even. The packed forms run at several times the rate of the scalar ones.
EBUF_FN void narrow(float a, float b, F16& x, F16& y) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(b), "f"(a));
  x.bits = static_cast<u16>(pair);
  y.bits = static_cast<u16>(pair >> 16);
}

EBUF_FN void narrow(float a, float b, BF16& x, BF16& y) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(b), "f"(a));
  x.bits = static_cast<u16>(pair);
  y.bits = static_cast<u16>(pair >> 16);
}

// sm_89 has the conversion too, but only from nvcc 12.1 on.
#define EBUF_HAS_E4M3 \
  (__CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1200 ? 890 : 900))
#if EBUF_HAS_E4M3
EBUF_FN u16 narrow_to_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

}  // namespace ebuf
