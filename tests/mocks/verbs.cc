// A libibverbs.so.1 that plays InfiniBand ports, for ranks that are threads of one process.
//
// MOCK_PORTS has a word `device:fabric:rate` for each port. A request between two fabrics is lost
// without a completion. A device whose name begins with "efa" is not InfiniBand. At exit it prints
// what each port has done, and any misuse ends the process.
//
// MOCK_DEVICES is a folder that stands for /sys/class/infiniband. With the mock of the CUDA driver,
// the port of each number is near the GPU of that number.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#undef ibv_get_device_list
#undef ibv_query_port

namespace {

struct Port : ibv_device {
  int fabric = 0, gb_per_s = 0;
  size_t written = 0, lost = 0, relaxed_regions = 0;
  // Reads over the network and of its own host, and queue pairs that have written a payload.
  size_t reads = 0, flushes = 0, carriers = 0;
  // Its accesses to the memory of the GPU that is near it, and of another.
  size_t near = 0, far = 0;
  ibv_qp_attr settings{};
};

struct CompletionQueue : ibv_cq {
  std::deque<ibv_wc> entries;
  bool is_armed = false;
};

struct Channel : ibv_comp_channel {
  ibv_cq* queue = nullptr;
};

struct Region : ibv_mr {
  unsigned access = 0;
};

struct QueuePair : ibv_qp {
  uint32_t remote = 0;
  bool is_carrier = false;
  std::deque<std::pair<uint64_t, ibv_sge>> receives;
};

std::mutex mutex;
std::vector<ibv_device*> ports;
// Keys and queue pair numbers are indices into these. What is destroyed becomes null.
std::vector<Region*> regions{nullptr};
std::vector<QueuePair*> queue_pairs{nullptr};

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "mock verbs: %s\n", what);
  std::abort();
}

Port& port_of(const ibv_context* context) { return *static_cast<Port*>(context->device); }

uint16_t lid_of(const ibv_context* context) {
  uint16_t index = 0;
  while (ports[index] != context->device) ++index;
  return index + 1;
}

// -1 for host memory.
int gpu_at(uint64_t address) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* const find = driver ? dlsym(driver, "mockGpuAt") : nullptr;
  return find ? reinterpret_cast<int (*)(uint64_t)>(find)(address) : -1;
}

void* checked(const ibv_qp& qp, uint32_t key, uint64_t address, size_t bytes, unsigned access) {
  const Region* region = regions.at(key);
  require(region && region->pd == qp.pd, "a key is not of the queue pair's domain");
  const auto start = reinterpret_cast<uint64_t>(region->addr);
  require(start <= address && address + bytes <= start + region->length, "out of a key's bounds");
  require((region->access & access) == access, "a key lacks the right");
  Port& port = port_of(qp.context);
  if (const int gpu = gpu_at(address); gpu >= 0)
    ++(gpu + 1 == lid_of(qp.context) ? port.near : port.far);
  return reinterpret_cast<void*>(address);
}

void complete(ibv_cq* cq, ibv_wc entry) {
  auto& queue = *static_cast<CompletionQueue*>(cq);
  queue.entries.push_back(entry);
  require(queue.entries.size() <= size_t(queue.cqe), "a completion queue overflows");
  if (queue.is_armed) eventfd_write(queue.channel->fd, 1);
  queue.is_armed = false;
}

void deliver(QueuePair& to, const void* message, uint32_t bytes, uint32_t immediate) {
  require(!to.receives.empty(), "a message finds no receive");
  const auto [id, room] = to.receives.front();
  to.receives.pop_front();
  require(bytes <= room.length, "a message is too long");
  require(!(regions.at(room.lkey)->access & IBV_ACCESS_RELAXED_ORDERING),
          "a message could pass the writes before it");
  if (bytes) std::memcpy(checked(to, room.lkey, room.addr, bytes, 0), message, bytes);
  ibv_wc entry{};
  entry.wr_id = id;
  entry.byte_len = bytes;
  entry.imm_data = immediate;
  entry.wc_flags = IBV_WC_WITH_IMM;
  complete(to.recv_cq, entry);
}

int post_send(ibv_qp* qp, ibv_send_wr* work, ibv_send_wr**) {
  const std::lock_guard lock(mutex);
  require(qp->state == IBV_QPS_RTS, "a queue pair is not ready to send");
  QueuePair* const peer = queue_pairs.at(static_cast<QueuePair*>(qp)->remote);
  Port& port = port_of(qp->context);
  if (!peer) return 0;
  if (port_of(peer->context).fabric != port.fabric) return ++port.lost, 0;
  for (; work; work = work->next) {
    const uint32_t bytes = work->num_sge ? work->sg_list->length : 0;
    void* const local =
        bytes ? checked(*qp, work->sg_list->lkey, work->sg_list->addr, bytes, 0) : nullptr;
    const auto remote = [&](unsigned access) {
      return checked(*peer, work->wr.rdma.rkey, work->wr.rdma.remote_addr, bytes, access);
    };
    if (work->opcode == IBV_WR_RDMA_WRITE) {
      std::memmove(remote(IBV_ACCESS_REMOTE_WRITE), local, bytes);
      port.written += bytes;
      if (bytes > 4096)
        port.carriers += !std::exchange(static_cast<QueuePair*>(qp)->is_carrier, true);
    } else if (work->opcode == IBV_WR_RDMA_READ) {
      std::memmove(local, remote(IBV_ACCESS_REMOTE_READ), bytes);
      ++(peer == qp ? port.flushes : port.reads);
    } else {
      deliver(*peer, local, bytes, work->imm_data);
    }
    ibv_wc entry{};
    entry.wr_id = work->wr_id;
    if (work->send_flags & IBV_SEND_SIGNALED) complete(qp->send_cq, entry);
  }
  return 0;
}

int post_recv(ibv_qp* qp, ibv_recv_wr* work, ibv_recv_wr**) {
  const std::lock_guard lock(mutex);
  require(qp->state != IBV_QPS_RESET, "a receive is posted too early");
  static_cast<QueuePair*>(qp)->receives.emplace_back(work->wr_id, *work->sg_list);
  return 0;
}

int poll_cq(ibv_cq* cq, int room, ibv_wc* found) {
  const std::lock_guard lock(mutex);
  auto& entries = static_cast<CompletionQueue*>(cq)->entries;
  int count = 0;
  for (; count < room && !entries.empty(); entries.pop_front()) found[count++] = entries.front();
  return count;
}

int arm(ibv_cq* cq, int) {
  const std::lock_guard lock(mutex);
  static_cast<CompletionQueue*>(cq)->is_armed = true;
  return 0;
}

void print_ports() {
  for (const ibv_device* device : ports) {
    const auto& port = *static_cast<const Port*>(device);
    std::printf("%s written=%zu lost=%zu relaxed=%zu pkey=%d timeout=%d retries=%d", port.name,
                port.written, port.lost, port.relaxed_regions, port.settings.pkey_index,
                port.settings.timeout, port.settings.retry_cnt);
    std::printf(" reads=%zu flushes=%zu carriers=%zu near=%zu far=%zu\n", port.reads, port.flushes,
                port.carriers, port.near, port.far);
  }
}

}  // namespace

extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  const std::lock_guard lock(mutex);
  if (ports.empty()) {
    std::istringstream words(std::getenv("MOCK_PORTS"));
    for (std::string word; words >> word;) {
      auto* port = new Port();
      std::sscanf(word.c_str(), "%31[^:]:%d:%d", port->name, &port->fabric, &port->gb_per_s);
      if (const char* devices = std::getenv("MOCK_DEVICES"))
        std::sprintf(port->ibdev_path, "%.160s/%.31s", devices,
                     word.substr(0, word.find(':')).c_str());
      const bool is_efa = word.rfind("efa", 0) == 0;
      port->transport_type = is_efa ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
      ports.push_back(port);
    }
    std::atexit(print_ports);
  }
  *count = ports.size();
  return ports.data();
}

ibv_context* ibv_open_device(ibv_device* device) {
  auto* context = new ibv_context();
  context->device = device;
  context->async_fd = eventfd(0, EFD_CLOEXEC);
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.poll_cq = poll_cq;
  context->ops.req_notify_cq = arm;
  return context;
}

int ibv_query_device(ibv_context*, ibv_device_attr* attributes) {
  attributes->phys_port_cnt = 1;
  attributes->max_qp_rd_atom = attributes->max_qp_init_rd_atom = 16;
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t, _compat_ibv_port_attr* out) {
  auto& port = *reinterpret_cast<ibv_port_attr*>(out);
  port.state = IBV_PORT_ACTIVE;
  port.link_layer = IBV_LINK_LAYER_INFINIBAND;
  port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = 1;
  port.lid = lid_of(context);
  port.active_width = 2;  // four lanes, each of 25 Gb/s for a speed of 32
  port.active_speed = 32 * port_of(context).gb_per_s / 100;
  return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t, uint32_t, ibv_gid_entry* entry, uint32_t,
                      size_t) {
  entry->gid = {{0xfe, 0x80}};
  entry->gid.raw[15] = lid_of(context);
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return new Channel{{context, eventfd(0, EFD_CLOEXEC), 0}};
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void*, ibv_comp_channel* channel, int) {
  auto* queue = new CompletionQueue();
  queue->context = context;
  queue->cqe = entries;
  queue->channel = channel;
  if (channel) static_cast<Channel*>(channel)->queue = queue;
  return queue;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void**) {
  eventfd_t count;
  *queue = static_cast<Channel*>(channel)->queue;
  return eventfd_read(channel->fd, &count);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t bytes, uint64_t, unsigned access) {
  const std::lock_guard lock(mutex);
  const uint32_t key = regions.size();
  port_of(pd->context).relaxed_regions += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  return regions.emplace_back(new Region{{pd->context, pd, address, bytes, 0, key, key}, access});
}

int ibv_dereg_mr(ibv_mr* region) {
  const std::lock_guard lock(mutex);
  regions[region->lkey] = nullptr;
  return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  const std::lock_guard lock(mutex);
  auto* qp = new QueuePair();
  qp->context = pd->context;
  qp->pd = pd;
  qp->send_cq = wanted->send_cq;
  qp->recv_cq = wanted->recv_cq;
  qp->qp_num = queue_pairs.size();
  return queue_pairs.emplace_back(qp);
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* wanted, int fields) {
  const std::lock_guard lock(mutex);
  require(wanted->qp_state == qp->state + 1, "a queue pair skips a state");
  qp->state = wanted->qp_state;
  ibv_qp_attr& settings = port_of(qp->context).settings;
  if (fields & IBV_QP_PKEY_INDEX) settings.pkey_index = wanted->pkey_index;
  if (fields & IBV_QP_TIMEOUT) settings.timeout = wanted->timeout;
  if (fields & IBV_QP_RETRY_CNT) settings.retry_cnt = wanted->retry_cnt;
  if (fields & IBV_QP_DEST_QPN) {
    const QueuePair* peer = queue_pairs.at(wanted->dest_qp_num);
    require(!peer || lid_of(peer->context) == wanted->ah_attr.dlid, "a peer has another LID");
    static_cast<QueuePair*>(qp)->remote = wanted->dest_qp_num;
  }
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const std::lock_guard lock(mutex);
  queue_pairs[qp->qp_num] = nullptr;
  return 0;
}

int ibv_close_device(ibv_context* context) { return close(context->async_fd); }
int ibv_destroy_comp_channel(ibv_comp_channel* channel) { return close(channel->fd); }
int ibv_dealloc_pd(ibv_pd*) { return 0; }
int ibv_destroy_cq(ibv_cq*) { return 0; }
int ibv_get_async_event(ibv_context*, ibv_async_event*) { return -1; }
void ibv_free_device_list(ibv_device**) {}
void ibv_ack_cq_events(ibv_cq*, unsigned) {}
void ibv_ack_async_event(ibv_async_event*) {}
const char* ibv_wc_status_str(ibv_wc_status) { return "a failure"; }
}
