// Writes the profiler's records. An operation's index in its channel's ring of records follows from
// its sequence number, so recording takes a few stores and no round trip to memory.
#pragma once

#include "elastic_buffer/detail/wait.h"

namespace ebuf {

EBUF_COLD void begin_record(Record* record, u64 record_index, u64 call, u64 time, u32 what,
                            u64 size) {
  record->number = record_index + 1;
  record->call = call;
  record->began = time;
  record->size = size;
  record->detail = 0;
  record->what = what;
}

EBUF_COLD Record* find_record(const DevComm* dev_comm, u32 channel, u64 record_index) {
  return at<Record>(dev_comm->records) + channel * dev_comm->num_records +
         ring_index(record_index, dev_comm->num_records);
}

// Writes one operation's record: `begin`, `ready` once the wait for peers is over, and `end`. Each
// method is for one thread, and does nothing while the profiler is off.
class Recorder {
 public:
  Recorder() = default;
  EBUF_FN Recorder(const DevComm& dev_comm, const ChannelTicket& ticket, u64 record_index)
      : record_(EBUF_RARELY(dev_comm.tracing) ? find_record(&dev_comm, ticket.index, record_index)
                                              : nullptr) {}

  EBUF_FN void begin(const ChannelTicket& ticket, u64 record_index, u64 time, u32 what,
                     u64 size) const {
    if (EBUF_RARELY(record_))
      begin_record(record_, record_index, record_call(ticket.token, !ticket.turn), time, what,
                   size);
  }

  // Sets `Record::detail`, replacing any earlier value.
  EBUF_FN void note(u64 detail) const {
    if (record_) store_flag(&record_->detail, detail);
  }

  EBUF_FN void note_wait(const DevComm& dev_comm, u32 peer) const {
    if (record_) note(dev_comm.peers[peer].number + 1);
  }
  EBUF_FN void describe(u32 what, u64 size) const {
    if (!record_) return;
    record_->what = what;
    record_->size = size;
  }

  EBUF_FN void ready() const {
    if (record_) record_->ready = now_ns();
  }

  EBUF_FN void end(Coop coop) const {
    if (!record_) return;
    record_->grid = record_grid(coop.num_blocks(), coop.block_coops() * kCoopThreads);
    record_->ended = now_ns();
  }

 private:
  Record* record_ = nullptr;
};

// A kernel that lets the CPU compare the device's clock with its own.
EBUF_FN void read_clock(Coop coop, const ClockArgs& args) {
  await_previous_kernel();
  coop.first([&] { store_flag(at<u64>(args.word), now_ns()); });
}

}  // namespace ebuf
