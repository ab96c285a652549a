// Implements verbs.h with libibverbs.
#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "elastic-buffer/src/transport/verbs/ffi.rs.h"
#include "verbs_library.h"

namespace ebuf::verbs {
namespace {

constexpr size_t kBatch = 32;
constexpr uint32_t kInlineBytes = 64;

template <class F>
void each_device(F f) {
  const auto free_list = EBUF_IBV(ibv_free_device_list);
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(
      EBUF_IBV(ibv_get_device_list)(&count), free_list);
  // ENOSYS is a kernel without RDMA.
  if (!list) return check(errno == ENOSYS ? 0 : errno, "list the devices");
  for (int i = 0; i < count; ++i) f(list.get()[i]);
}

// A port's rate in Gb/s, or 0 if it is unknown.
uint32_t rate_of(const ibv_port_attr& port) {
  // Each field has one bit set, which is an index into its table.
  constexpr uint32_t kLanes[] = {1, 4, 8, 12, 2};
  constexpr uint32_t kLaneRates[] = {2, 4, 8, 10, 14, 25, 50, 100};
  if (!port.active_speed || !port.active_width || port.active_width > 16) return 0;
  return kLanes[__builtin_ctz(port.active_width)] * kLaneRates[__builtin_ctz(port.active_speed)];
}

std::shared_ptr<ibv_context> open_device(ibv_device* device) {
  const auto close = EBUF_IBV(ibv_close_device);
  return own(EBUF_IBV(ibv_open_device)(device), close, "open the device");
}

ibv_device_attr attributes_of(ibv_context* context) {
  ibv_device_attr attributes{};
  check(EBUF_IBV(ibv_query_device)(context, &attributes), "query the device");
  return attributes;
}

PortState describe_port(ibv_context* context, uint8_t number) {
  ibv_port_attr port{};
  // This entry point fills in the fields up to `link_layer` and `flags`.
  check(EBUF_IBV(ibv_query_port)(context, number, reinterpret_cast<_compat_ibv_port_attr*>(&port)),
        "query a port");
  PortState state{};
  state.device = context->device->name;
  state.folder = context->device->ibdev_path;
  state.number = number;
  state.active = port.state == IBV_PORT_ACTIVE;
  state.ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  state.global = state.ethernet || (port.flags & IBV_QPF_GRH_REQUIRED);
  state.mtu = 128u << port.active_mtu;
  state.lid = port.lid;
  state.gb_per_s = rate_of(port);
  const auto query_gid = EBUF_IBV(_ibv_query_gid_ex);
  for (int index = 0; index < std::min(port.gid_tbl_len, 256); ++index) {
    ibv_gid_entry entry{};
    if (query_gid(context, number, index, &entry, 0, sizeof(entry))) continue;  // an unused entry
    Gid gid{{}, static_cast<uint8_t>(index), entry.gid_type == IBV_GID_TYPE_ROCE_V2};
    std::memcpy(gid.raw.data(), entry.gid.raw, 16);
    state.gids.push_back(gid);
  }
  return state;
}

size_t poll(ibv_cq* queue, rust::Slice<Completion> completions) {
  ibv_wc found[kBatch];
  const int count = ibv_poll_cq(queue, std::min(kBatch, completions.size()), found);
  if (count < 0) throw std::runtime_error("a completion queue cannot be polled");
  for (int i = 0; i < count; ++i) {
    const ibv_wc& completion = found[i];
    const bool has_immediate =
        completion.status == IBV_WC_SUCCESS && (completion.wc_flags & IBV_WC_WITH_IMM);
    completions[i] = {completion.wr_id, completion.status, completion.byte_len,
                      has_immediate ? ntohl(completion.imm_data) : 0};
  }
  return count;
}

void set_nonblocking(int descriptor) {
  check(fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK), "set O_NONBLOCK");
}

class IbvMemoryRegion : public MemoryRegion {
 public:
  explicit IbvMemoryRegion(std::shared_ptr<ibv_mr> region) : region_(std::move(region)) {}
  uint32_t local_key() const override { return region_->lkey; }
  uint32_t remote_key() const override { return region_->rkey; }

 private:
  std::shared_ptr<ibv_mr> region_;
};

class IbvQueuePair : public QueuePair {
 public:
  IbvQueuePair(std::shared_ptr<ibv_qp> qp, uint8_t port, uint32_t inline_bytes)
      : qp_(std::move(qp)), port_(port), inline_bytes_(inline_bytes) {}

  uint32_t number() const override { return qp_->qp_num; }

  void connect(const ConnectParams& params) const override {
    ibv_qp_attr state{};
    state.qp_state = IBV_QPS_INIT;
    state.port_num = port_;
    state.pkey_index = params.pkey_index;
    state.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    modify(state, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "prepare a queue pair");

    state = {};
    state.qp_state = IBV_QPS_RTR;
    state.path_mtu = static_cast<ibv_mtu>(__builtin_ctz(params.mtu / 128));
    state.dest_qp_num = params.remote_qp_num;
    state.rq_psn = params.remote_psn;
    state.max_dest_rd_atomic = params.reads;
    state.min_rnr_timer = 12;  // 0.64 ms
    state.ah_attr.port_num = port_;
    state.ah_attr.dlid = params.remote_lid;
    state.ah_attr.sl = params.service_level;
    state.ah_attr.is_global = params.global;
    std::memcpy(state.ah_attr.grh.dgid.raw, params.remote_gid.data(), 16);
    state.ah_attr.grh.sgid_index = params.gid_index;
    state.ah_attr.grh.hop_limit = 64;
    state.ah_attr.grh.traffic_class = params.traffic_class;
    modify(state,
           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
           "connect a queue pair");

    state = {};
    state.qp_state = IBV_QPS_RTS;
    state.sq_psn = params.local_psn;
    state.timeout = params.ack_timeout;
    state.retry_cnt = params.retries;
    state.rnr_retry = 6;  // credits keep a receive posted for every message
    state.max_rd_atomic = params.reads;
    modify(state,
           IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_MAX_QP_RD_ATOMIC,
           "start a queue pair");
  }

  void post_send(rust::Slice<const WorkRequest> requests) const override {
    for (size_t first = 0; first < requests.size(); first += kBatch) {
      const size_t count = std::min(kBatch, requests.size() - first);
      ibv_sge sges[kBatch];
      ibv_send_wr list[kBatch];
      for (size_t i = 0; i < count; ++i) {
        list[i] = translate(requests[first + i], sges[i]);
        list[i].next = i + 1 < count ? &list[i + 1] : nullptr;
      }
      // Only the last request is signalled. Its completion stands for those before it.
      list[count - 1].send_flags |= IBV_SEND_SIGNALED;
      ibv_send_wr* bad_request = nullptr;
      check(ibv_post_send(qp_.get(), list, &bad_request), "post work");
    }
  }

  void post_recv(const WorkRequest& request) const override {
    ibv_sge sge{request.address, request.bytes, request.local_key};
    ibv_recv_wr work{request.id, nullptr, &sge, 1};
    ibv_recv_wr* bad_request = nullptr;
    check(ibv_post_recv(qp_.get(), &work, &bad_request), "post a receive");
  }

  size_t poll_send_cq(rust::Slice<Completion> completions) const override {
    return poll(qp_->send_cq, completions);
  }

 private:
  void modify(ibv_qp_attr& state, int fields, const char* action) const {
    check(EBUF_IBV(ibv_modify_qp)(qp_.get(), &state, IBV_QP_STATE | fields), action);
  }

  ibv_send_wr translate(const WorkRequest& request, ibv_sge& sge) const {
    sge = {request.address, request.bytes, request.local_key};
    ibv_send_wr work{};
    work.wr_id = request.id;
    work.sg_list = &sge;
    work.num_sge = request.bytes != 0;  // some devices take a length of 0 for 2 GiB
    if (request.opcode == Opcode::Send) {
      work.opcode = IBV_WR_SEND_WITH_IMM;
      work.imm_data = htonl(request.immediate);
      // A write is never inline: the CPU would read its source, which may be on a GPU.
      work.send_flags = request.bytes && request.bytes <= inline_bytes_ ? IBV_SEND_INLINE : 0;
    } else {
      work.opcode = request.opcode == Opcode::Write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
      work.wr.rdma.remote_addr = request.remote_address;
      work.wr.rdma.rkey = request.remote_key;
    }
    return work;
  }

  std::shared_ptr<ibv_qp> qp_;
  uint8_t port_;
  uint32_t inline_bytes_;
};

class IbvContext : public Context {
 public:
  IbvContext(ibv_device* device, uint32_t receives) : context_(open_device(device)) {
    const auto free_domain = EBUF_IBV(ibv_dealloc_pd);
    const auto free_channel = EBUF_IBV(ibv_destroy_comp_channel);
    domain_ = own(EBUF_IBV(ibv_alloc_pd)(context_.get()), free_domain,
                  "allocate a protection domain", context_);
    channel_ = own(EBUF_IBV(ibv_create_comp_channel)(context_.get()), free_channel,
                   "create a completion channel", context_);
    recv_cq_ = create_cq(receives, channel_);
    set_nonblocking(channel_->fd);
    set_nonblocking(context_->async_fd);
  }

  std::unique_ptr<MemoryRegion> register_memory(uint64_t address, size_t bytes, bool remote,
                                                bool relaxed, int32_t dma_buf,
                                                uint64_t offset) const override {
    const int access = IBV_ACCESS_LOCAL_WRITE |
                       (remote ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ : 0) |
                       (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
    const auto release = EBUF_IBV(ibv_dereg_mr);
    ibv_mr* region =
        dma_buf < 0
            ? EBUF_IBV(ibv_reg_mr_iova2)(domain_.get(), reinterpret_cast<void*>(address), bytes,
                                         address, access)
            : EBUF_IBV(ibv_reg_dmabuf_mr)(domain_.get(), offset, bytes, address, dma_buf, access);
    return std::make_unique<IbvMemoryRegion>(own(region, release, "register memory", domain_));
  }

  std::unique_ptr<QueuePair> create_qp(uint8_t port, uint32_t sends,
                                       uint32_t receives) const override {
    const auto create = EBUF_IBV(ibv_create_qp);
    const auto destroy = EBUF_IBV(ibv_destroy_qp);
    const auto send_cq = create_cq(sends, nullptr);
    ibv_qp_init_attr init{};
    init.qp_type = IBV_QPT_RC;
    init.send_cq = send_cq.get();
    init.recv_cq = recv_cq_.get();
    init.cap = {sends, receives, 1, 1, kInlineBytes};
    ibv_qp* qp = create(domain_.get(), &init);
    if (!qp) {
      init.cap = {sends, receives, 1, 1, 0};
      qp = create(domain_.get(), &init);
    }
    return std::make_unique<IbvQueuePair>(
        own(qp, destroy, "create a queue pair", domain_, send_cq, recv_cq_), port,
        init.cap.max_inline_data);
  }

  size_t poll_recv_cq(rust::Slice<Completion> completions) const override {
    return poll(recv_cq_.get(), completions);
  }

  void arm() const override {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    while (get_cq_event_(channel_.get(), &queue, &unused) == 0) ack_cq_events_(queue, 1);
    check(ibv_req_notify_cq(recv_cq_.get(), 0), "ask to be woken");
  }

  int32_t completion_fd() const override { return channel_->fd; }
  int32_t async_fd() const override { return context_->async_fd; }

  bool next_event(Event& event) const override {
    ibv_async_event found{};
    if (get_async_event_(context_.get(), &found)) return false;
    const ibv_event_type type = found.event_type;
    event.kind = type == IBV_EVENT_PORT_ERR                                   ? EventKind::PortDown
                 : type == IBV_EVENT_PORT_ACTIVE                              ? EventKind::PortUp
                 : type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ? EventKind::Fatal
                                                                              : EventKind::Other;
    const bool of_port = event.kind == EventKind::PortDown || event.kind == EventKind::PortUp;
    event.port = of_port ? found.element.port_num : 0;
    ack_async_event_(&found);
    return true;
  }

 private:
  std::shared_ptr<ibv_cq> create_cq(uint32_t entries,
                                    std::shared_ptr<ibv_comp_channel> channel) const {
    const auto destroy = EBUF_IBV(ibv_destroy_cq);
    return own(EBUF_IBV(ibv_create_cq)(context_.get(), entries, nullptr, channel.get(), 0), destroy,
               "create a completion queue", context_, channel);
  }

  decltype(&ibv_get_cq_event) get_cq_event_ = EBUF_IBV(ibv_get_cq_event);
  decltype(&ibv_ack_cq_events) ack_cq_events_ = EBUF_IBV(ibv_ack_cq_events);
  decltype(&ibv_get_async_event) get_async_event_ = EBUF_IBV(ibv_get_async_event);
  decltype(&ibv_ack_async_event) ack_async_event_ = EBUF_IBV(ibv_ack_async_event);
  std::shared_ptr<ibv_context> context_;
  std::shared_ptr<ibv_pd> domain_;
  std::shared_ptr<ibv_comp_channel> channel_;
  std::shared_ptr<ibv_cq> recv_cq_;
};

}  // namespace

rust::Vec<PortState> list_ports() {
  rust::Vec<PortState> ports;
  std::string last_error;
  each_device([&](ibv_device* device) {
    if (device->transport_type != IBV_TRANSPORT_IB) {
      last_error = std::string(device->name) +
                   " is neither InfiniBand nor RoCE, and EFA and iWARP are not supported";
      return;
    }
    // A container often lists devices that it may not open.
    try {
      const auto context = open_device(device);
      const ibv_device_attr attributes = attributes_of(context.get());
      for (int number = 1; number <= attributes.phys_port_cnt; ++number) {
        PortState port = describe_port(context.get(), number);
        port.reads =
            std::clamp(std::min(attributes.max_qp_rd_atom, attributes.max_qp_init_rd_atom), 1, 16);
        ports.push_back(std::move(port));
      }
    } catch (const std::system_error& error) {
      last_error = std::string(device->name) + ": " + error.what();
    }
  });
  if (ports.empty() && !last_error.empty()) throw std::runtime_error(last_error);
  return ports;
}

std::shared_ptr<Context> open_context(rust::Str name, uint32_t receives) {
  std::shared_ptr<Context> context;
  each_device([&](ibv_device* device) {
    if (name == device->name) context = std::make_shared<IbvContext>(device, receives);
  });
  if (!context) throw std::runtime_error("the device is gone");
  return context;
}

rust::String describe_status(uint32_t status) {
  try {
    return EBUF_IBV(ibv_wc_status_str)(static_cast<ibv_wc_status>(status));
  } catch (const std::runtime_error&) {
    return "status " + std::to_string(status);
  }
}

}  // namespace ebuf::verbs
