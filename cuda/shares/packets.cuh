// Shares as flagged packets, which are pushed. The shares are equal or all the root's, and no
// payload spans two runs.
#pragma once

#include "packet_bank.cuh"

namespace ebuf {

// `T` is what it reduces, or void for a gather.
template <class T, u32 kRanks>
class SharePackets {
  using Bank = PacketBank<kRanks>;

 public:
  EBUF_FN SharePackets(const Scope& scope, const ShareArgs& args, u32 item)
      : bank_(scope),
        args_(args),
        begin_(item * args.slice_bytes),
        bytes_(Bank::kWhole ? args.slice_bytes : clip(begin_, args.slice_bytes, args.most_bytes)) {}

  EBUF_FN bool run(Team team) const {
    // The ranks that have a share.
    const bool rooted = !Bank::kWhole && args_.method & kRooted;
    const u32 first = rooted ? bank_.place_of(args_.root) : 0,
              end = rooted ? first + 1 : bank_.num_ranks();
    const bool has_share = !rooted || bank_.rank() == first;
    const u32 run = args_.run, stride = rooted ? 0 : run, columns = (bytes_ + 7) / 8;

    const auto packet = [&](u32 i) { return bank_.start() + 2 * begin_ + 16 * i; };
    // Where payload `i` of the first share lies in the whole tensor.
    const auto place = [&](u32 i) {
      const u32 position = begin_ + 8 * i;
      return args_.num_rows == 1 ? position
                                 : position / run * static_cast<u32>(args_.pitch) + position % run;
    };

    if constexpr (std::is_void_v<T>) {
      team.each(has_share ? columns : 0, [&](u32 i) {
        const u64 payload = Bank::load(args_.input + (begin_ + 8 * i), i, bytes_);
        bank_.send_to_all(packet(i), payload);
        if (!rooted)
          Bank::store(args_.output + (place(i) + bank_.number(bank_.rank()) * stride), i, bytes_,
                      payload);
      });
      bank_.wake(team);
      return team.all(columns, [&](u32 i) {
        const u64 output = args_.output + place(i);
        return bank_.collect(first, end, packet(i), [&](u32 peer, u64 payload) {
          Bank::store(output + bank_.number(peer) * stride, i, bytes_, payload);
        });
      });
    } else {
      team.each(columns, [&](u32 i) {
        const u64 input = args_.input + place(i);
        bank_.scatter(first, end, packet(i), [&](u32 peer) {
          return Bank::load(input + bank_.number(peer) * stride, i, bytes_);
        });
      });
      bank_.wake(team);
      return team.all(has_share ? columns : 0, [&](u32 i) {
        u64 payload =
            Bank::load(args_.input + (place(i) + bank_.number(bank_.rank()) * stride), i, bytes_);
        if (!bank_.template reduce<T>(packet(i), args_.reduction, payload)) return false;
        Bank::store(args_.output + (begin_ + 8 * i), i, bytes_, payload);
        return true;
      });
    }
  }

 private:
  Bank bank_;
  const ShareArgs& args_;
  u32 begin_;
  u32 bytes_;
};

template <class T>
EBUF_COLD bool share_any_packets(Team team, Scope scope, const ShareArgs* args, u32 item) {
  if (args->method & kRooted && !check_root(team, scope, args->root)) return false;
  return SharePackets<T, 0>(scope, *args, item).run(team);
}

template <class T>
EBUF_FN void share_packets(Team team, const ShareArgs& args) {
  prefetch_share(args.input, std::is_void_v<T> ? args.most_bytes : args.pitch * args.num_rows);
  Collective collective(team, args.collective, false);
  const auto work = [&](u32 item) {
    const Scope& scope = collective.scope;
    return with_ranks(
        collective.table(),
        (args.input | args.output | args.run) % 8 == 0 && args.reduction == kSum &&
            !(args.method & kRooted) && is_full(collective.table()) &&
            (item + 1) * args.slice_bytes <= args.most_bytes,
        [&](auto n) { return SharePackets<T, decltype(n)::value>(scope, args, item).run(team); },
        [&] { return share_any_packets<T>(team, scope, &args, item); });
  };
  collective.run(args.num_tiles, 0, work, [] { return true; });
}

}  // namespace ebuf
