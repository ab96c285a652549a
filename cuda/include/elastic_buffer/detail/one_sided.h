// One-sided communication, addressed by rank, region and offset.
//
// An offset counts from the start of the writer's part of the reader's region. A mapped peer's
// part is written directly. For a proxied peer the bytes go to staging that mirrors the part, and
// the proxy carries them. So staging may be written again exactly when the part may.
//
// Signals are words of the `SignalPad`, each with one writer. A signal arrives after all that its
// coop put before it. Every function that returns false has recorded a fault.
#pragma once

#include "tiles.h"
#include "wait.h"

// The offset in a `SignalPad` of `field[index]`.
#define EBUF_SIGNAL(field, index) (offsetof(::ebuf::SignalPad, field) + ::ebuf::u64{8} * (index))

namespace ebuf {

// Some bytes of this rank's part of a peer's region.
struct Extent {
  u32 region;
  u64 offset;
  u64 bytes;
};

// Where to write what is bound for `peer`. `signal_after` sends it.
EBUF_FN u64 outbox(const DevComm& dev_comm, u32 peer, u32 region, u64 offset) {
  return dev_comm.peers[peer].base[kOutbox + region] + offset;
}

// Where to read what `peer` put. It is always local memory.
EBUF_FN u64 inbox(const DevComm& dev_comm, u32 peer, u32 region, u64 offset) {
  return dev_comm.peers[peer].base[kInbox + region] + offset;
}

// A peer's copy of the symmetric heap at `offset`, or 0 if loads and stores do not reach it.
EBUF_FN u64 peer_ptr(const DevComm& dev_comm, u32 peer, u64 offset) {
  const u64 heap = dev_comm.peers[peer].base[kHeap];
  return heap ? heap + offset : 0;
}

// Waits until the proxy has taken `count` commands.
EBUF_COLD bool wait_for_proxy(OpContext op, u64 count) {
  const DevComm& dev_comm = *op.dev_comm;
  LocalState& local = local_of(dev_comm);
  if (load_local(&local.queue_tail) >= count) return true;
  u64 tail = 0;
  const bool ok = wait(op, dev_comm.rank, [&] {
    tail = load_acquire(&at<ProxyQueue>(dev_comm.queue)->tail);  // pairs with the proxy's release
    return tail >= count;
  });
  store_local(&local.queue_tail, tail);  // a stale value only costs another load
  return ok;
}

// One thread: queues a `Command` for the proxy, first waiting for room in the queue.
EBUF_COLD bool enqueue(OpContext op, u32 peer, Extent data, u64 signal, u64 value) {
  const DevComm& dev_comm = *op.dev_comm;
  const u64 position = add_acquire(&local_of(dev_comm).queue_head, 1);
  const u64 depth = dev_comm.queue_depth;
  if (position >= depth && !wait_for_proxy(op, position - depth + 1)) return false;
  Command& command = at<Command>(dev_comm.queue + sizeof(ProxyQueue))[ring_index(position, depth)];
  command.peer = dev_comm.peers[peer].number;
  command.region = data.region;
  command.offset = data.offset;
  command.bytes = data.bytes;
  command.signal = signal;
  command.value = value;
  store_release(&command.number, position + 1);  // pairs with the proxy's acquire
  ring_doorbell(dev_comm.queue + offsetof(ProxyQueue, doorbell));
  return true;
}

// One thread: sends `data`, which is already in the outbox, and then the signal.
EBUF_FN bool signal_after(const OpContext& op, u32 peer, Extent data, u64 signal, u64 value) {
  const DevComm& dev_comm = *op.dev_comm;
  if (EBUF_RARELY(dev_comm.peers[peer].proxied)) return enqueue(op, peer, data, signal, value);
  // Pairs with the acquire in `read_signal`.
  store_release(at<u64>(outbox(dev_comm, peer, kControl, signal)), value);
  ring_doorbell(dev_comm.peers[peer].doorbell);
  return true;
}

// One thread: sends a signal without data.
EBUF_FN bool signal(const OpContext& op, u32 peer, u64 signal, u64 value) {
  return signal_after(op, peer, Extent{}, signal, value);
}

// One thread: writes a word of the peer's `SignalPad`. It orders nothing before it, and so costs no
// fence.
EBUF_FN bool put_word(const OpContext& op, u32 peer, u64 signal, u64 value) {
  const DevComm& dev_comm = *op.dev_comm;
  if (EBUF_RARELY(dev_comm.peers[peer].proxied)) return enqueue(op, peer, Extent{}, signal, value);
  store_flag(at<u64>(outbox(dev_comm, peer, kControl, signal)), value);
  return true;
}

// Coop-wide: copies up to 4 GiB from local memory to the peer, and then signals unless `signal` is
// kNone. The source is free on return.
EBUF_FN bool put_signal(Coop coop, const OpContext& op, u32 peer, Extent data, u64 from, u64 signal,
                        u64 value) {
  const DevComm& dev_comm = *op.dev_comm;
  copy(coop, outbox(dev_comm, peer, data.region, data.offset), from, data.bytes);
  if (signal == kNone && !dev_comm.peers[peer].proxied) return true;
  return coop.one([&] { return signal_after(op, peer, data, signal, value); });
}

// Coop-wide: a `put_signal` without the signal.
EBUF_FN bool put(Coop coop, const OpContext& op, u32 peer, Extent data, u64 from) {
  return put_signal(coop, op, peer, data, from, kNone, 0);
}

// Reads a word that the peer's `put_word` wrote.
EBUF_FN u64 read_word(const DevComm& dev_comm, u32 peer, u64 signal) {
  return load_flag(at<u64>(inbox(dev_comm, peer, kControl, signal)));
}

// Reads a signal. The acquire pairs with the release in `signal_after`, so what the peer put before
// the signal can be read afterwards.
EBUF_FN u64 read_signal(const DevComm& dev_comm, u32 peer, u64 signal) {
  return load_acquire(at<u64>(inbox(dev_comm, peer, kControl, signal)));
}

// One thread: waits until the peer's signal is at least `value`.
EBUF_FN bool wait_until(const OpContext& op, u32 peer, u64 signal, u64 value) {
  return wait(op, peer, [&] { return read_signal(*op.dev_comm, peer, signal) >= value; });
}

// One thread, after reading a mapped peer's tensor. A peer that has failed may have reused the
// tensor meanwhile. This then waits until the CPU hears the cause, and is false.
EBUF_FN bool peer_has_not_failed(const OpContext& op, u32 peer) {
  return wait(op, peer, [&] { return !read_word(*op.dev_comm, peer, EBUF_SIGNAL(failed, 0)); });
}

// One thread: waits until the proxy has taken all that this rank has queued. Each peer gets that
// before anything later, even if the buffer is dropped next.
EBUF_FN bool quiet(const OpContext& op) {
  const DevComm& dev_comm = *op.dev_comm;
  return !dev_comm.queue || wait_for_proxy(op, load_local(&local_of(dev_comm).queue_head));
}

}  // namespace ebuf
