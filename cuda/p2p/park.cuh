// Lets a receive wait without an SM.
//
// A warp that polls keeps a whole SM from a kernel such as cuBLAS's. So where a queue's waits have
// been long, the CPU queues three things for a receive: `pipeline_park`, a wait of the stream for
// the queue's `Progress::wake`, and then the usual kernels. The first polls briefly. If no message
// comes it sets that word, which *parks* the receive. The sender or the proxy clears it after each
// message, and the watchdog does at a timeout, an abort or the sender's goodbye.
//
// Waking too early is harmless, since the usual kernels wait for the message themselves.
#pragma once

#include "runtime/channel.cuh"

namespace ebuf {

// About twice the time that a parked receive takes to wake.
constexpr u64 kSpinBeforeParkingNs = 25000;
// The `ChannelState::park_credit` after a long wait.
constexpr u64 kParkCredit = 8;

EBUF_COLD void set_park_credit(const ChannelTicket* ticket, u64 credit) {
  store_flag(&channel_of(*ticket).park_credit, credit);
  store_flag(&progress_of(*ticket).park_credit, credit);
}

// One thread. It leaves whatever is unusual to the next kernel.
EBUF_FN void park_unless_announced(const PipelineArgs& args) {
  const DevComm& dev_comm = *at<const DevComm>(args.dev_comm);
  const Transfer& call = args.recv;
  ChannelState& channel = channel_of(call.ticket);
  if (call.ticket.turn && load_local(&channel.turn) + 1 < call.ticket.turn) return;
  u64 lock, sequence;
  load_flags(&channel.lock, lock, sequence);
  const u64 credit = load_flag(&channel.park_credit);
  if (load_flag(&local_at(args.dev_comm).failed) || lock != seq_tag(sequence) ||
      dev_comm.peers[call.peer].port != call.port)
    return;

  const u64 signal = EBUF_SIGNAL(announced, announcement_index(call.queue, sequence));
  const auto is_announced = [&] {
    return announces(read_word(dev_comm, call.peer, signal), sequence);
  };
  const u64 since = now_ns();
  store_flags(&channel.parked_message, sequence + 1, since);
  do {
    if (is_announced()) return set_park_credit(&call.ticket, credit - (credit != 0));
  } while (now_ns() - since < kSpinBeforeParkingNs);

  Progress& progress = progress_of(call.ticket);
  u8* const code = reinterpret_cast<u8*>(&progress.wake);
  set_park_credit(&call.ticket, kParkCredit);
  store_flag(&progress.parked, long_wait_word(sequence, dev_comm.peers[call.peer].number, kOpRecv));
  release_next_flags();  // pairs with the watchdog's acquire of `wake`
  store_byte(code, args.no_deadline ? kParkedWithoutDeadline : kParkedUntilTimeout);
  // That store may have undone a wake. The CPU wakes after it has stored its reason. A kernel
  // spares the fence for that, and has its count of messages in the same word instead.
  order_stores_before_loads();
  const bool is_sent = dev_comm.peers[call.peer].proxied
                           ? is_announced()
                           : has_woken_for(load_flag(&progress.wake), sequence) | is_announced();
  if (is_sent || load_flag(&status_of(dev_comm).stop)) store_byte(code, 0);
}

EBUF_FN void pipeline_park(Coop coop, const PipelineArgs& args) {
  await_previous_kernel();
  coop.first([&] { park_unless_announced(args); });
}

}  // namespace ebuf
