//! The ways in which a rank finds the others.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::broker::{self, Broker};
use super::endpoint::{Address, Endpoint, ListenerInfo};
use super::handshake::Hello;
use super::host_info::HostInfo;
use super::launcher::Discovery;
use super::listener::{Exposure, Listener};
use super::secret::Secret;
use super::service::Service;
use super::star::{MismatchError, StarBootstrap};
use super::start::{JobStart, check_rank_slot};
use super::token::{Token, random};
use super::{launcher, wire};
use crate::base::{DEFAULT_TIMEOUT, Error, ErrorKind, Result, env, open_files};

/// Set in a process that is started as a spare.
pub(crate) const IS_SPARE: &str = "EBUF_SPARE";
const SPARE_ID: &str = "EBUF_SPARE_ID";

/// Names a group that is yet to form, a [newcomer](crate::ElasticBuffer::newcomer), or where a job
/// [accepts spares](crate::Job::accept_spares). One rank makes it, and the engine passes it to the
/// others. Treat it as a secret: whoever has it can join.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// The id's first bytes, which are also its format's version. Unused bytes are zero.
    const MAGIC: [u8; 8] = *b"ebuf-id1";
    /// Where the bytes of a broker's address begin. They run to the end.
    const BROKER: usize = 128 - broker::BYTES;

    /// A new, random id, for ranks on this host.
    pub fn new() -> Result<Self> {
        let mut bytes = [0; 128];
        bytes[..8].copy_from_slice(&Self::MAGIC);
        bytes[8..40].copy_from_slice(&random::<32>()?);
        Ok(Self(bytes))
    }

    /// A new, random id, for ranks on any hosts. Rank 0, or the newcomer, will listen on `address`
    /// until all have connected.
    pub fn at(address: impl ToSocketAddrs) -> Result<Self> {
        let (Self(mut bytes), address) = (Self::new()?, resolve(address)?);
        bytes[40..42].copy_from_slice(&address.port().to_le_bytes());
        bytes[42..58].copy_from_slice(&broker::octets(address.ip()));
        Ok(Self(bytes))
    }

    /// A new, random id for one group on any hosts, with no address to choose, as NCCL's is.
    ///
    /// A thread of this process listens on a free port, and tells the ranks where rank 0 is. It ends
    /// once they have met. The process must live until then, and need not be a rank.
    pub fn brokered() -> Result<Self> {
        let mut id = Self::new()?;
        let address = Broker::start(&id.token())?;
        id.0[Self::BROKER..].copy_from_slice(&address);
        Ok(id)
    }

    fn broker(&self) -> Option<Broker> {
        Broker::from_bytes(&self.token(), self.0.last_chunk()?)
    }

    /// The id at which a launcher's spares and its job meet, if the environment has one.
    pub(crate) fn of_spares() -> Result<Option<Self>> {
        let invalid = |_| Error::invalid(format!("{SPARE_ID} is not a UniqueId in hexadecimal"));
        env::text(SPARE_ID).map(|text| Self::from_hex(&text).map_err(invalid)).transpose()
    }

    pub(super) fn token(&self) -> Token {
        Token::of(&self.0[..Self::BROKER])
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        let port = u16::from_le_bytes([self.0[40], self.0[41]]);
        let ip = Ipv6Addr::from(*self.0[42..].first_chunk::<16>()?);
        (port != 0).then(|| (ip.to_canonical(), port).into())
    }

    /// The id, for sending.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0
    }

    /// The id, as hexadecimal text for an environment variable or a file.
    pub fn to_hex(&self) -> String {
        hex::encode(self.0)
    }

    /// Reads what [`to_hex`](Self::to_hex) gave. Spaces and line ends around it are ignored.
    pub fn from_hex(text: &str) -> Result<Self> {
        Self::from_bytes(&hex::decode(text.trim()).unwrap_or_default())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let id = bytes.try_into().ok().filter(|_| bytes.starts_with(&Self::MAGIC));
        id.map(Self).ok_or_else(|| Error::invalid("these are not the 128 bytes of a UniqueId"))
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UniqueId(..)")
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<SocketAddr> {
    let invalid = |why| Error::invalid(format!("the master address {why}"));
    let mut found = address.to_socket_addrs().or_else(|error| {
        open_files::check("look up the master address")?;
        Err(invalid(format!("is bad: {error}")))
    })?;
    found
        .find(|address| address.port() != 0)
        .ok_or_else(|| invalid("needs a port other than 0".into()))
}

/// How the ranks find rank 0, and where the job's token comes from.
#[derive(Clone)]
enum Method {
    /// At a known address. The job's name is no secret, so the user's token keeps others out.
    Named {
        /// Where rank 0 listens. It may be a wildcard, and so differ from `connect`.
        listen: Address,
        connect: Address,
        job: String,
        /// `None` stands for the user's token file, which is read on joining.
        secret: Option<Secret>,
    },
    Id(UniqueId),
    /// Rank 0 publishes its address and a random token through the launcher's service.
    Service(Service),
}

impl Method {
    /// Only this user's processes reach the socket, so it needs no token by default.
    fn on_this_host(job: String) -> Self {
        let address = Address::local(&Token::of(job.as_bytes()));
        let secret = Some(Secret::from_env().unwrap_or_else(Secret::none));
        Self::Named { listen: address.clone(), connect: address, job, secret }
    }

    fn by_address(listen: SocketAddr, connect: SocketAddr, job: String) -> Self {
        let (listen, connect) = (Address::Tcp(listen), Address::Tcp(connect));
        Self::Named { listen, connect, job, secret: Secret::from_env() }
    }
}

/// A rank's number in a group that is yet to form, and how it finds the others. Ranks may start in
/// any order.
///
/// ```
/// use elastic_buffer::{Rendezvous, UniqueId};
///
/// let id = UniqueId::new()?;
/// let other = std::thread::spawn(move || Rendezvous::unique_id(1, 2, &id).join());
/// let group = Rendezvous::unique_id(0, 2, &id).join()?;
/// assert_eq!(group.num_ranks(), 2);
/// # other.join().unwrap()?;
/// # Ok::<(), elastic_buffer::Error>(())
/// ```
#[derive(Clone)]
pub struct Rendezvous {
    rank: usize,
    num_ranks: usize,
    local_rank: Option<usize>,
    method: Method,
    timeout: Duration,
    /// Where the launcher's spares will come.
    pub(crate) spare_id: Option<UniqueId>,
}

impl Rendezvous {
    fn new(rank: usize, num_ranks: usize, method: Method) -> Self {
        Self { rank, num_ranks, local_rank: None, method, timeout: DEFAULT_TIMEOUT, spare_id: None }
    }

    /// Reads the launcher's environment: `mpirun` of Open MPI or MPICH, `srun`, `torchrun` or
    /// `ebuf run`. Without one the error is [`NoLauncher`](crate::ErrorKind::NoLauncher).
    pub fn from_env() -> Result<Self> {
        if env::text(IS_SPARE).is_some() {
            return Err(Error::invalid(format!(
                "{IS_SPARE} is set, so this process is a spare of a running job: it must call Spare::from_env, and form no group"
            )));
        }
        let placement = launcher::detect(|name| std::env::var(name).ok())?;
        tracing::debug!(
            place.launcher = placement.launcher,
            place.rank = placement.rank,
            place.num_ranks = placement.num_ranks,
            "found a launcher"
        );
        let method = match placement.discovery {
            Discovery::OneHost => Method::on_this_host(placement.job),
            Discovery::Service(service) => Method::Service(service),
            Discovery::Master { host, port } => {
                let connect = resolve((host, port)).map_err(|error| error.on(placement.rank))?;
                // On rank 0's own host its name may stand for a loopback address.
                Method::by_address((Ipv6Addr::UNSPECIFIED, port).into(), connect, placement.job)
            }
        };
        Ok(Self {
            local_rank: placement.local_rank,
            spare_id: UniqueId::of_spares()?,
            ..Self::new(placement.rank, placement.num_ranks, method)
        })
    }

    /// Without a launcher: rank 0 listens on `address` until all have connected. Only ranks with
    /// the same token get in, and others get [`TokenMismatch`](ErrorKind::TokenMismatch).
    ///
    /// The token is `EBUF_TOKEN`, or else is in `elastic-buffer/token` under `$XDG_CONFIG_HOME` or
    /// `~/.config`. That file is made on first use. With `EBUF_TOKEN=none` anyone can join.
    pub fn master(rank: usize, num_ranks: usize, address: impl ToSocketAddrs) -> Result<Self> {
        let address = resolve(address).map_err(|error| error.on(rank))?;
        Ok(Self::new(rank, num_ranks, Method::by_address(address, address, "by hand".into())))
    }

    /// Forms the group with the other holders of `id`, which may be threads or processes.
    pub fn unique_id(rank: usize, num_ranks: usize, id: &UniqueId) -> Self {
        Self::new(rank, num_ranks, Method::Id(*id))
    }

    /// Overrides `EBUF_TOKEN`, which a test cannot set for one of its threads.
    #[cfg(feature = "unstable")]
    #[must_use]
    pub fn token(mut self, token: &str) -> Self {
        if let Method::Named { secret, .. } = &mut self.method {
            *secret = Some(Secret::of(token));
        }
        self
    }

    /// How long to wait for the others, in [`join`](Self::join) in each collective call on a
    /// [`Group`](crate::Group), and in [`Job::recover`](crate::Job::recover). The default is 100 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many ranks the group will have.
    pub fn num_ranks(&self) -> usize {
        self.num_ranks
    }

    /// Waits until all ranks have reached rank 0.
    pub(crate) fn start(self) -> Result<JobStart> {
        let Self { rank, num_ranks, local_rank, .. } = self;
        let connected = check_rank_slot(rank, num_ranks).and_then(|()| self.connect());
        let (token, star) = connected.map_err(|error| error.on(rank))?;
        Ok(JobStart::over_star((rank, num_ranks), local_rank, token, star))
    }

    fn connect(self) -> Result<(Token, StarBootstrap)> {
        let Self { rank, num_ranks, timeout, .. } = self;
        let hello = Hello { rank, num_ranks };
        let connect_at = |listen: Address,
                          connect: Address,
                          token: Token,
                          mismatch: MismatchError<'_>| {
            let key = token.clone();
            let star = match rank {
                0 => {
                    StarBootstrap::root(Listener::at(&[listen], key)?, num_ranks, timeout, mismatch)
                }
                _ => {
                    let endpoint = Endpoint { addresses: vec![connect], key };
                    StarBootstrap::join(&endpoint, hello, timeout, mismatch)
                }
            };
            Ok((token, star?))
        };
        match self.method {
            Method::Named { listen, connect, job, secret } => {
                let secret = secret.map_or_else(Secret::from_users_file, Ok)?;
                if rank == 0 && secret.is_none() && matches!(listen, Address::Tcp(_)) {
                    tracing::warn!(
                        "this job is unauthenticated: its token is `none`, so whoever reaches \
                         {listen} can join it"
                    );
                }
                let mismatch = |peer| {
                    let (address, cure) = (connect.to_string(), secret.how_to_share());
                    Error::from(ErrorKind::TokenMismatch { peer, address, cure })
                };
                connect_at(listen, connect.clone(), secret.token(&job), Some(&mismatch))
            }
            Method::Id(id) => {
                let token = id.token();
                if let Some(broker) = id.broker() {
                    return meet_through(&broker, &token, hello, timeout).map(|star| (token, star));
                }
                let address = id.address().map_or_else(|| Address::local(&token), Address::Tcp);
                connect_at(address.clone(), address, token, None)
            }
            Method::Service(service) if rank == 0 => {
                let opened = Token::new().and_then(|token| {
                    let (listener, info) = Listener::open(&token, true, Exposure::Anywhere)?;
                    Ok((listener, (token, info, HostInfo::here()?)))
                });
                let root_info = wire::encode(&opened.as_ref().map(|(_, root_info)| root_info));
                service.broadcast(Some(&root_info), timeout)?;
                let (listener, (token, ..)) = opened?;
                Ok((token, StarBootstrap::root(listener, num_ranks, timeout, None)?))
            }
            Method::Service(service) => {
                let root_info: Result<(Token, ListenerInfo, HostInfo)> =
                    wire::decode(&service.broadcast(None, timeout)?)?;
                let (token, info, theirs) = root_info.map_err(|error| error.on(0))?;
                join_root(&token, (info, theirs), hello, timeout).map(|star| (token, star))
            }
        }
    }
}

fn meet_through(
    broker: &Broker,
    token: &Token,
    hello: Hello,
    timeout: Duration,
) -> Result<StarBootstrap> {
    if hello.rank != 0 {
        return join_root(token, wire::decode(&broker.fetch(hello, timeout)?)?, hello, timeout);
    }
    let exposure = if broker.is_on_network() { Exposure::Anywhere } else { Exposure::Nowhere };
    let (listener, info) = Listener::open(token, true, exposure)?;
    let _published = broker.publish(hello, &wire::encode(&(info, HostInfo::here()?)))?;
    StarBootstrap::root(listener, hello.num_ranks, timeout, None)
}

/// Connects to a rank 0 that has told where it listens.
fn join_root(
    token: &Token,
    (info, theirs): (ListenerInfo, HostInfo),
    hello: Hello,
    timeout: Duration,
) -> Result<StarBootstrap> {
    let mut endpoint = info.endpoint(token, &HostInfo::here()?, &theirs);
    // Rank 0 may be on this host.
    endpoint.addresses.insert(0, Address::local(&endpoint.key));
    StarBootstrap::join(&endpoint, hello, timeout, None)
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rendezvous")
            .field("rank", &self.rank)
            .field("num_ranks", &self.num_ranks)
            .finish_non_exhaustive()
    }
}
