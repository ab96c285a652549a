//! The bindings of `cpp/verbs.h`, which documents the classes and their methods.

pub(super) use bridge::*;

#[cxx::bridge(namespace = "ebuf::verbs")]
mod bridge {
    #[derive(Clone, Copy)]
    struct Gid {
        raw: [u8; 16],
        index: u8,
        roce_v2: bool,
    }

    #[derive(Clone, Default)]
    struct PortState {
        device: String,
        /// The device's folder in sysfs.
        folder: String,
        number: u8,
        active: bool,
        ethernet: bool,
        /// The port's packets need a global routing header.
        global: bool,
        mtu: u32,
        lid: u16,
        /// 0 if the driver does not say.
        gb_per_s: u32,
        /// How many RDMA reads a queue pair may have in flight.
        reads: u8,
        gids: Vec<Gid>,
    }

    struct ConnectParams {
        remote_qp_num: u32,
        remote_gid: [u8; 16],
        remote_lid: u16,
        /// The first packet sequence numbers of the two directions.
        remote_psn: u32,
        local_psn: u32,
        gid_index: u8,
        global: bool,
        mtu: u32,
        reads: u8,
        service_level: u8,
        traffic_class: u8,
        pkey_index: u16,
        ack_timeout: u8,
        retries: u8,
    }

    enum Opcode {
        Write,
        Read,
        Send,
    }

    #[derive(Clone, Copy)]
    struct WorkRequest {
        id: u64,
        opcode: Opcode,
        address: u64,
        bytes: u32,
        local_key: u32,
        remote_address: u64,
        remote_key: u32,
        immediate: u32,
    }

    #[derive(Clone, Copy, Default)]
    struct Completion {
        id: u64,
        /// 0 for success.
        status: u32,
        bytes: u32,
        immediate: u32,
    }

    enum EventKind {
        Other,
        PortDown,
        PortUp,
        Fatal,
    }

    struct Event {
        kind: EventKind,
        port: u8,
    }

    unsafe extern "C++" {
        include!("verbs.h");

        fn list_ports() -> Result<Vec<PortState>>;
        fn open_context(device: &str, receives: u32) -> Result<SharedPtr<Context>>;
        fn describe_status(status: u32) -> String;

        type MemoryRegion;
        fn local_key(self: &MemoryRegion) -> u32;
        fn remote_key(self: &MemoryRegion) -> u32;

        type QueuePair;
        fn number(self: &QueuePair) -> u32;
        fn connect(self: &QueuePair, params: &ConnectParams) -> Result<()>;
        /// # Safety
        /// Until a request completes, its memory is the device's to read or write.
        unsafe fn post_send(self: &QueuePair, requests: &[WorkRequest]) -> Result<()>;
        /// # Safety
        /// As for `post_send`.
        unsafe fn post_recv(self: &QueuePair, request: &WorkRequest) -> Result<()>;
        fn poll_send_cq(self: &QueuePair, completions: &mut [Completion]) -> Result<usize>;

        type Context;
        /// # Safety
        /// The memory stays mapped while it is registered, and if `remote`, peers may write it.
        unsafe fn register_memory(
            self: &Context,
            address: u64,
            bytes: usize,
            remote: bool,
            relaxed: bool,
            dma_buf: i32,
            offset: u64,
        ) -> Result<UniquePtr<MemoryRegion>>;
        fn create_qp(
            self: &Context,
            port: u8,
            sends: u32,
            receives: u32,
        ) -> Result<UniquePtr<QueuePair>>;
        fn poll_recv_cq(self: &Context, completions: &mut [Completion]) -> Result<usize>;
        fn arm(self: &Context) -> Result<()>;
        fn completion_fd(self: &Context) -> i32;
        fn async_fd(self: &Context) -> i32;
        fn next_event(self: &Context, event: &mut Event) -> bool;
    }
}

macro_rules! thread_safe {
    ($($name:ident),*) => {$(
        // SAFETY: every function of libibverbs may be called from any thread.
        unsafe impl Send for $name {}
        // SAFETY: libibverbs also allows several threads to use one object at once.
        unsafe impl Sync for $name {}
    )*};
}

thread_safe!(Context, QueuePair, MemoryRegion);
