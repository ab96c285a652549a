//! The way into `cpp/verbs.h`, which explains each item.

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
        /// The device's, in sysfs.
        folder: String,
        number: u8,
        active: bool,
        ethernet: bool,
        /// Its packets need a global routing header.
        global: bool,
        mtu: u32,
        lid: u16,
        /// How many RDMA reads a pair may have under way.
        reads: u8,
        gids: Vec<Gid>,
    }

    struct Connection {
        their_pair: u32,
        their_gid: [u8; 16],
        their_lid: u16,
        /// The first packet numbers.
        their_sequence: u32,
        our_sequence: u32,
        gid_index: u8,
        global: bool,
        mtu: u32,
        reads: u8,
        service_level: u8,
        traffic_class: u8,
    }

    enum Verb {
        Write,
        Read,
        Send,
    }

    #[derive(Clone, Copy)]
    struct Request {
        id: u64,
        verb: Verb,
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
        fn open_nic(device: &str, receives: u32) -> Result<SharedPtr<Nic>>;
        fn describe_status(status: u32) -> String;

        type Registration;
        fn local_key(self: &Registration) -> u32;
        fn remote_key(self: &Registration) -> u32;

        type Pair;
        fn number(self: &Pair) -> u32;
        fn connect(self: &Pair, connection: &Connection) -> Result<()>;
        /// # Safety
        /// Until a request completes, its memory is the device's to read or write.
        unsafe fn post(self: &Pair, requests: &[Request]) -> Result<()>;
        /// # Safety
        /// The same.
        unsafe fn post_receive(self: &Pair, request: &Request) -> Result<()>;
        fn poll_sent(self: &Pair, completions: &mut [Completion]) -> Result<usize>;

        type Nic;
        /// # Safety
        /// The memory stays mapped while it is registered, and if `remote`, peers may write it.
        unsafe fn add_memory(
            self: &Nic,
            address: u64,
            bytes: usize,
            remote: bool,
            dma_buf: i32,
            offset: u64,
        ) -> Result<UniquePtr<Registration>>;
        fn add_pair(self: &Nic, port: u8, sends: u32, receives: u32) -> Result<UniquePtr<Pair>>;
        fn poll_received(self: &Nic, completions: &mut [Completion]) -> Result<usize>;
        fn arm(self: &Nic) -> Result<()>;
        fn arrivals(self: &Nic) -> i32;
        fn events(self: &Nic) -> i32;
        fn next_event(self: &Nic, event: &mut Event) -> bool;
    }
}

macro_rules! thread_safe {
    ($($name:ident),*) => {$(
        // SAFETY: every function of libibverbs may be called from any thread, and at once.
        unsafe impl Send for $name {}
        // SAFETY: the same.
        unsafe impl Sync for $name {}
    )*};
}

thread_safe!(Nic, Pair, Registration);
