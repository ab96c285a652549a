//! The crate's error type, and every kind of error with its message.

use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::label::Label;
use super::operation::Operation;
use super::rank_set::RankList;
use super::wait_graph::{Standing, WaitGraphDisplay};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A cause, and the rank that found it.
///
/// An error that ends a collective or the epoch is passed on to the other ranks unchanged,
/// so [`rank`](Self::rank) need not be the caller's. Ranks are numbered as in the buffer or the
/// group that gave the error, and the message adds the job's numbers where they differ. Its serde
/// form is for processes of one release, not for storing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    rank: Option<usize>,
    kind: Box<ErrorKind>,
    label: Option<Box<Label>>,
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// The rank that found the error; `None` if it arose before the caller had a rank.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    /// The [name](crate::Builder::name) of the buffer that gave the error, if it has one.
    pub fn buffer_name(&self) -> Option<&str> {
        self.label.as_ref()?.name.as_deref()
    }

    /// The job's number for a rank that this error names, such as [`rank`](Self::rank) or a `peer`.
    /// It is `None` for a rank that joined only the buffer, and in an error of no buffer or group.
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        self.label.as_ref()?.job_rank(rank)
    }

    /// Whether this rank of the job found the error, or is named in it.
    pub(crate) fn is_about_job_rank(&self, job_rank: usize) -> bool {
        let in_job = |rank| self.label.as_ref().map_or(Some(rank), |label| label.job_rank(rank));
        self.kind.peers().into_iter().chain(self.rank).any(|rank| in_job(rank) == Some(job_rank))
    }

    /// Names the buffer or the group, unless the error already names one.
    pub(crate) fn labelled(mut self, label: &Label) -> Self {
        self.label.get_or_insert_with(|| Box::new(label.clone()));
        self
    }

    /// Names the rank, unless the error already names one.
    pub(crate) fn on(mut self, rank: usize) -> Self {
        self.rank.get_or_insert(rank);
        self
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        ErrorKind::InvalidArgument { reason: reason.into() }.into()
    }

    pub(crate) fn unsupported(reason: impl Into<String>) -> Self {
        ErrorKind::Unsupported { reason: reason.into() }.into()
    }

    /// An error of the system or a library. One about a shortage of descriptors gets its own kind.
    pub(crate) fn system(action: impl Into<String>, cause: impl fmt::Display) -> Self {
        let (action, cause) = (action.into(), cause.to_string());
        descriptor_shortage(&action, &cause).unwrap_or(ErrorKind::System { action, cause }.into())
    }

    pub(crate) fn is_about_open_files(&self) -> bool {
        matches!(self.kind(), ErrorKind::TooManyOpenFiles { .. })
    }
}

/// The shortage of descriptors that `cause` reports, if any. It matches the system's text for the
/// error, since C++ exceptions and a caller's bootstrap give no errno.
pub(super) fn descriptor_shortage(action: &str, cause: &str) -> Option<Error> {
    let cause = cause.to_lowercase();
    let reports = |errno: Errno| {
        let text = io::Error::from(errno).to_string().to_lowercase();
        text.split(" (os error").next().is_some_and(|text| cause.contains(text))
    };
    let limit = if reports(Errno::NFILE) {
        "`sysctl fs.file-max`".into()
    } else if reports(Errno::MFILE) || reports(Errno::TOOMANYREFS) {
        // Descriptors on their way through a socket count against this limit too.
        let limit = getrlimit(Resource::Nofile).current;
        format!("`ulimit -n`, which is {}", limit.unwrap_or(u64::MAX))
    } else {
        return None;
    };
    Some(ErrorKind::TooManyOpenFiles { action: action.into(), limit }.into())
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self { rank: None, kind: Box::new(kind), label: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let no_label = Label::default();
        let label = self.label.as_deref().unwrap_or(&no_label);
        self.rank.iter().try_for_each(|&rank| write!(f, "{}: ", label.rank(rank)))?;
        self.kind.fmt(f)?;
        self.kind.peers().into_iter().try_for_each(|peer| match label.other_number(peer) {
            Some(job_rank) => write!(f, " (rank {peer} is job rank {job_rank})"),
            None => Ok(()),
        })
    }
}

impl std::error::Error for Error {}

/// Turns an operating system's or a library's error into ours.
pub(crate) trait ErrorContext<T> {
    fn context(self, action: &str) -> Result<T>;
}

impl<T, E: fmt::Display> ErrorContext<T> for Result<T, E> {
    fn context(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::system(action, cause))
    }
}

/// The cause of an [`Error`]. A `sequence` counts the operations before it on its channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // each message says what the fields are
pub enum ErrorKind {
    /// An argument, a setting or an environment variable makes no sense.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument { reason: String },

    /// A rank number is not below the number of ranks.
    #[error("rank {given} is out of range: there are {num_ranks} ranks, numbered from 0")]
    #[non_exhaustive]
    RankOutOfRange { given: usize, num_ranks: usize },

    /// The other end of a message is not one of this rank's pipeline peers.
    #[error(
        "rank {peer} is not a pipeline peer of this rank: declare it on both with Pipeline::peers"
    )]
    #[non_exhaustive]
    UndeclaredPeer { peer: usize },

    /// A message is larger than a slot.
    #[error("a message of {bytes} bytes exceeds the slot size of {limit}: raise max_tensor_bytes")]
    #[non_exhaustive]
    TooLarge { bytes: usize, limit: usize },

    /// A tensor or a stream is not on the buffer's device.
    #[error("{found}, but the buffer is on {expected}")]
    #[non_exhaustive]
    WrongDevice { found: String, expected: String },

    /// The stream is being captured, and the buffer was not built for that.
    #[error("the stream is capturing a graph: build the buffer with allow_capture")]
    CaptureNotAllowed,

    /// A pull algorithm was forced, but some ranks cannot read each other's memory.
    #[error(
        "{algorithm} reads the peers' memory, but some peers are proxied: use a push algorithm"
    )]
    #[non_exhaustive]
    NeedsMappedPeers { algorithm: String },

    /// Two ranks were given different settings.
    #[error("{setting} is {ours} here but {theirs} on rank {peer}")]
    #[non_exhaustive]
    ConfigMismatch { setting: String, ours: String, peer: usize, theirs: String },

    /// The environment shows no launcher.
    #[error(
        "no launcher found: start under mpirun, srun, torchrun or `ebuf run`, or give rank and address by hand"
    )]
    NoLauncher,

    /// Two processes or threads claim one rank.
    #[error("rank {duplicate} was started twice")]
    #[non_exhaustive]
    DuplicateRank { duplicate: usize },

    /// Some ranks did not start in time.
    #[error("ranks {} did not start within {waited:?}", RankList(missing))]
    #[non_exhaustive]
    NeverStarted { missing: Vec<usize>, waited: Duration },

    /// The rendezvous address belongs to someone else.
    #[error("{address} is in use, by another program, another job or a second rank 0")]
    #[non_exhaustive]
    AddressInUse { address: String },

    /// A rank was rejected because it has another token.
    #[error(
        "this rank and rank {peer} have different tokens, or are of two jobs that both use {address}. {cure}"
    )]
    #[non_exhaustive]
    TokenMismatch { peer: usize, address: String, cure: String },

    /// There is too little memory.
    #[error("{bytes} bytes do not fit in {place}")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize, place: String },

    /// The process, or its host, has no file descriptor left.
    #[error("cannot {action}: too many open files: raise {limit}")]
    #[non_exhaustive]
    TooManyOpenFiles { action: String, limit: String },

    /// This build, machine or job cannot do what was asked.
    #[error("{reason}")]
    #[non_exhaustive]
    Unsupported { reason: String },

    /// Pipeline messages are under way, and would be lost.
    #[error(
        "rank {from} has sent {sent} messages to rank {to}, which has received {received}: finish them first"
    )]
    #[non_exhaustive]
    Undelivered { from: usize, to: usize, sent: u64, received: u64 },

    /// A recovery has found that a peer did not receive what this rank counted as
    /// [sent](crate::ElasticBuffer::send). It is reported once, and nothing else has failed.
    #[error(
        "before the last recovery, {sent} sends to rank {peer} had completed, but {received} of its receives: go on with message number {received}"
    )]
    #[non_exhaustive]
    MessagesOutOfStep { peer: usize, sent: u64, received: u64 },

    /// A loss has ended a [`Group`](crate::Group)'s last call on only some ranks. This call fails on
    /// all, so that two different calls never pair, and the next one is in step.
    #[error("the group's last call completed on only some ranks, so this one fails on all")]
    GroupOutOfStep,

    /// A receive met a message of another size, which is still queued.
    #[error(
        "message {sequence} from rank {peer} has {sent_bytes} bytes, but {asked_bytes} were asked for: call pp_clear_error and receive it again"
    )]
    #[non_exhaustive]
    SizeMismatch { peer: usize, sequence: u64, sent_bytes: usize, asked_bytes: usize },

    /// A token names an expert that does not exist.
    #[error(
        "token {token} has the expert id {id}, but there are {num_experts} experts, and -1 for none"
    )]
    #[non_exhaustive]
    BadExpert { token: usize, id: i64, num_experts: usize },

    /// A fetch has an index that no rank's table has a row for.
    #[error("index number {position} of a fetch is {index}, but the ranks have {num_rows} rows")]
    #[non_exhaustive]
    BadIndex { position: usize, index: i64, num_rows: usize },

    /// A token names an expert whose rank is inactive, and the caller has not chosen to go on
    /// without it.
    #[error(
        "token {token} has expert {expert}, which is on the inactive rank {peer}: move it with a placement, or ask for `absent` to go on without it"
    )]
    #[non_exhaustive]
    AbsentExpert { token: usize, expert: usize, peer: usize },

    /// A rank has more tokens than the buffer was built for.
    #[error(
        "token {limit} is the first of {num_tokens} that does not fit: raise the MoE's max_tokens"
    )]
    #[non_exhaustive]
    TooManyTokens { num_tokens: usize, limit: usize },

    /// A tensor on the experts' side has fewer rows than the routing needs.
    #[error(
        "{operation} has {rows} rows on rank {peer}, whose tensors hold {room}: size them by moe_max_rows"
    )]
    #[non_exhaustive]
    TooFewRows { operation: Operation, peer: usize, rows: usize, room: usize },

    /// Two ranks made different collective calls.
    #[error("this rank called {ours}, but rank {peer} called {theirs}")]
    #[non_exhaustive]
    CallMismatch { ours: String, peer: usize, theirs: String },

    /// A wait on the device lasted longer than the timeout, though no rank is known to be dead.
    /// The chain of waits that begins at `peer` ends at `root`.
    #[error(
        "{operation} number {sequence} timed out waiting for rank {peer}{}", WaitGraphDisplay(*root, standings)
    )]
    #[non_exhaustive]
    Timeout {
        operation: Operation,
        sequence: u64,
        peer: usize,
        root: usize,
        standings: Vec<Standing>,
    },

    /// A wait on the CPU lasted longer than the timeout.
    #[error("{call} timed out after {waited:?} waiting for rank {peer}")]
    #[non_exhaustive]
    Unresponsive { call: String, peer: usize, waited: Duration },

    /// A peer's process ended without dropping its buffer.
    #[error("rank {peer} is lost: its connection closed")]
    #[non_exhaustive]
    PeerLost { peer: usize },

    /// A peer's heartbeats have ceased. It may be stopped or cut off, and may come back.
    #[error("rank {peer} is unreachable: nothing has been heard of it for {silence:?}")]
    #[non_exhaustive]
    PeerUnreachable { peer: usize, silence: Duration },

    /// A call names a rank slot that is vacant in this epoch.
    #[error("rank {peer} is not active: it is lost, has left, or has yet to join")]
    #[non_exhaustive]
    Inactive { peer: usize },

    /// Too few ranks can be reached to go on without the others, which may be alive.
    #[error(
        "ranks {} are no majority, and cannot go on without ranks {}, which may be alive",
        RankList(reachable),
        RankList(unreachable)
    )]
    #[non_exhaustive]
    NoMajority { reachable: Vec<usize>, unreachable: Vec<usize> },

    /// The other ranks have gone on without this one.
    #[error(
        "the job has gone on without this rank: drop its buffers, and come back as a spare or a newcomer"
    )]
    Evicted,

    /// A recovery or a change has ended the epoch, and this rank has not begun another.
    #[error("the epoch has ended for a recovery or a change: call recover")]
    EpochEnded,

    /// A rank has called [`Job::recover`](crate::Job::recover), which all ranks must now do.
    /// Its numbers are the job's, whichever buffer gives it.
    #[error(
        "job rank {job_rank} is recovering the job{}: call the job's recover",
        if lost.is_empty() { String::new() } else { format!(", which has lost the ranks {}", RankList(lost)) }
    )]
    #[non_exhaustive]
    JobRecovering { job_rank: usize, lost: Vec<usize> },

    /// [`copy_state`](crate::ElasticBuffer::copy_state) has found no rank to copy from.
    #[error(
        "every rank of the buffer is new, so none has a state to copy: load it, and call mark_state_loaded"
    )]
    NoState,

    /// A [spare](crate::Spare) has stood by for its whole timeout.
    #[error("no job had a place for this spare within {waited:?}")]
    #[non_exhaustive]
    NeverPlaced { waited: Duration },

    /// A graph was replayed after a change that it cannot follow.
    #[error(
        "{operation} was captured before the buffer's sizes or routes changed: capture it again"
    )]
    #[non_exhaustive]
    StaleGraph { operation: Operation },

    /// Nothing that the settings allow reaches a peer.
    #[error("there is no route to rank {peer} on {host}: {reason}")]
    #[non_exhaustive]
    NoRoute { peer: usize, host: String, reason: String },

    /// A network link failed, though the peer may be alive.
    #[error("the link {link} to rank {peer} failed: {cause}")]
    #[non_exhaustive]
    LinkFailed { peer: usize, link: String, cause: String },

    /// A peer dropped its buffer while this rank still needed it.
    #[error("rank {peer} dropped its buffer while {call} waited for it")]
    #[non_exhaustive]
    PeerLeft { peer: usize, call: String },

    /// A graph replay overlapped another call on the same channel.
    #[error(
        "{operation} overlapped another call on its channel: order the streams that replay graphs"
    )]
    #[non_exhaustive]
    ConcurrentUse { operation: Operation },

    /// A dictionary or an object is past one of the buffer's [`Limits`](crate::dict::Limits).
    #[error(
        "a message has {found} {what}, but the limit is {limit}: raise it with Builder::message_limits"
    )]
    #[non_exhaustive]
    OverLimit { what: String, found: u64, limit: u64 },

    /// What a rank sent is not the dictionary or the object that was expected.
    #[error("a message cannot be read: {reason}")]
    #[non_exhaustive]
    BadMessage { reason: String },

    /// The buffer is suspended, and has released its memory.
    #[error("the buffer is suspended: call resume")]
    Suspended,

    /// The buffer was aborted, or dropped with work under way.
    #[error("the buffer was aborted")]
    Aborted,

    /// The buffer has been [closed](crate::ElasticBuffer::close).
    #[error("the buffer is closed")]
    Closed,

    /// The call was made in a forked child, on something that its parent had made.
    #[error(
        "this process is a fork of the one that made this group or buffer, and cannot use it: make a new one here"
    )]
    Forked,

    /// The operating system, the driver or the caller's bootstrap reported an error.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System { action: String, cause: String },
}

impl ErrorKind {
    /// The other ranks that the cause is about.
    fn peers(&self) -> Vec<usize> {
        match *self {
            Self::Timeout { peer, root, .. } if root != peer => vec![peer, root],
            Self::Undelivered { from, .. } => vec![from],
            Self::MessagesOutOfStep { peer, .. } => vec![peer],
            Self::UndeclaredPeer { peer }
            | Self::ConfigMismatch { peer, .. }
            | Self::SizeMismatch { peer, .. }
            | Self::AbsentExpert { peer, .. }
            | Self::TooFewRows { peer, .. }
            | Self::CallMismatch { peer, .. }
            | Self::Timeout { peer, .. }
            | Self::Unresponsive { peer, .. }
            | Self::PeerLost { peer }
            | Self::PeerUnreachable { peer, .. }
            | Self::Inactive { peer }
            | Self::NoRoute { peer, .. }
            | Self::LinkFailed { peer, .. }
            | Self::PeerLeft { peer, .. } => vec![peer],
            _ => Vec::new(),
        }
    }
}
