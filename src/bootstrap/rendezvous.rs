//! The ways in which a rank finds the others.

use std::fmt;
use std::net::ToSocketAddrs;
use std::time::Duration;

use super::broker::Broker;
use super::endpoint::{Address, Endpoint, Exposure, ListenerInfo};
use super::handshake::Hello;
use super::host_info::HostInfo;
use super::launcher::Discovery;
use super::listener::Listener;
use super::root::{Root, resolve};
use super::secret::Secret;
use super::service::Service;
use super::star::StarBootstrap;
use super::start::{JobStart, check_rank_slot};
use super::token::Token;
use super::unique_id::UniqueId;
use super::{launcher, wire};
use crate::base::{DEFAULT_TIMEOUT, Error, Result, Scale, env};

/// Set in a process that is started as a spare.
pub(crate) const IS_SPARE: &str = "EBUF_SPARE";

/// How the ranks find rank 0, and where the job's token comes from.
#[derive(Clone)]
enum Method {
    /// At a known place. The job's name is no secret, so the user's token keeps others out.
    Named {
        root: Root,
        job: String,
        /// `None` stands for the user's token file, which is read on joining.
        secret: Option<Secret>,
    },
    Id(UniqueId),
    /// Rank 0 publishes its address and a random token through the launcher's service.
    Service(Service),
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
    pub(crate) scale: Result<Scale>,
}

impl Rendezvous {
    fn new(rank: usize, num_ranks: usize, method: Method) -> Self {
        let (timeout, scale) = (DEFAULT_TIMEOUT, Scale::from_env());
        Self { rank, num_ranks, local_rank: None, method, timeout, spare_id: None, scale }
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
        let job = placement.job;
        let method = match placement.discovery {
            Discovery::OneHost(master) => {
                let root = Root::ThisHost(Address::local(&Token::of(job.as_bytes())), master);
                // Only this user's processes reach the socket, so it needs no token by default.
                let secret = Some(Secret::from_env().unwrap_or_else(Secret::none));
                Method::Named { root, job, secret }
            }
            Discovery::Service(service) => Method::Service(service),
            Discovery::Master(master) => {
                Method::Named { root: Root::Master(master), job, secret: Secret::from_env() }
            }
        };
        Ok(Self {
            local_rank: placement.local_rank,
            spare_id: UniqueId::of_spares()?,
            ..Self::new(placement.rank, placement.num_ranks, method)
        })
    }

    /// Without a launcher: rank 0 listens on `address` until all have connected. Only ranks with
    /// the same token get in, and others get [`TokenMismatch`](crate::ErrorKind::TokenMismatch).
    ///
    /// The token is `EBUF_TOKEN`, or else is in `elastic-buffer/token` under `$XDG_CONFIG_HOME` or
    /// `~/.config`. That file is made on first use. With `EBUF_TOKEN=none` anyone can join.
    pub fn master(rank: usize, num_ranks: usize, address: impl ToSocketAddrs) -> Result<Self> {
        let root = Root::Addresses(resolve(address).map_err(|error| error.on(rank))?);
        let method = Method::Named { root, job: "by hand".into(), secret: Secret::from_env() };
        Ok(Self::new(rank, num_ranks, method))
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

    /// Sets `EBUF_PLAY_LARGE=on`, likewise.
    #[cfg(feature = "unstable")]
    #[must_use]
    pub fn play_large(self) -> Self {
        Self { scale: Ok(Scale::Large), ..self }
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
        match self.method {
            Method::Named { root, job, secret } => {
                root.meet((&job, &secret.map_or_else(Secret::from_users_file, Ok)?), hello, timeout)
            }
            Method::Id(id) => {
                let key = id.token();
                let addresses =
                    vec![id.address().map_or_else(|| Address::local(&key), Address::Tcp)];
                let star = match id.broker() {
                    Some(broker) => meet_through(&broker, &key, hello, timeout),
                    None if rank == 0 => StarBootstrap::root(
                        Listener::at(&addresses, key)?,
                        num_ranks,
                        timeout,
                        None,
                        None,
                    ),
                    None => StarBootstrap::join(&Endpoint { addresses, key }, hello, timeout, None),
                };
                Ok((id.token(), star?))
            }
            Method::Service(service) if rank == 0 => {
                let opened = Token::new().and_then(|token| {
                    let (listener, info) = Listener::open(&token, true, Exposure::Anywhere)?;
                    Ok((listener, (token, info, HostInfo::here()?)))
                });
                let root_info = wire::encode(&opened.as_ref().map(|(_, root_info)| root_info));
                service.broadcast(Some(&root_info), timeout)?;
                let (listener, (token, ..)) = opened?;
                Ok((token, StarBootstrap::root(listener, num_ranks, timeout, None, None)?))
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
    StarBootstrap::root(listener, hello.num_ranks, timeout, None, None)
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
