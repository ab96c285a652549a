//! How spares reach a running job.
//!
//! 1. A rank of the job, the spare's *contact*, listens at the address of a [`UniqueId`]. If it
//!    dies, another rank of its host takes the address over.
//! 2. The spare connects, sends an [`Application`], and waits for as long as it likes.
//! 3. When the job has a place for it, the contact sends an offer with the job's token.
//! 4. The spare connects to every rank. Until then, the contact relays its collective calls.

use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::endpoint::{Address, ConnectFailure, Endpoint};
use super::handshake::Hello;
use super::host_info::host_name;
use super::listener::Listener;
use super::token::{MaskedToken, Token};
use super::unique_id::UniqueId;
use super::wire;
use super::wire::{Connection, Kind};
use crate::base::{Deadline, Error, ErrorKind, MAX_JOB_RANKS, Result};
use crate::protocol;

/// The first and the longest pause between a spare's tries to connect. A job that has just lost the
/// spare's contact may be waiting for it.
const RETRY_PERIODS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_APPLICATION_BYTES: usize = 1024;

fn endpoint(id: &UniqueId) -> Endpoint {
    let key = id.token();
    Endpoint {
        addresses: vec![id.address().map_or_else(|| Address::local(&key), Address::Tcp)],
        key,
    }
}

/// What the job knows of a spare that waits.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Application {
    version: u32,
    pub host: String,
    /// The only place that the spare takes, if it is particular.
    pub rank: Option<usize>,
}

impl Application {
    pub fn new(host: String, rank: Option<usize>) -> Self {
        Self { version: protocol::VERSION, host, rank }
    }
}

/// The connection between a spare and its contact.
pub(crate) struct SpareConnection {
    connection: Connection,
    key: Token,
}

impl SpareConnection {
    /// On the spare: waits until a job at `id` makes an offer, and gives it with the job's token.
    /// `keep_waiting` is asked a few times a second.
    pub fn await_offer<T: DeserializeOwned>(
        id: &UniqueId,
        rank: Option<usize>,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(Self, Token, T)> {
        let (endpoint, hello) = (endpoint(id), Hello { rank: 0, num_ranks: 0 });
        let application = Application::new(host_name(), rank);
        let is_patient = || keep_waiting().is_ok();
        let [shortest, longest] = RETRY_PERIODS;
        let mut pause = shortest;
        loop {
            match endpoint.connect(hello, HANDSHAKE_TIMEOUT, &mut 0, &is_patient)? {
                Ok(connection) => {
                    let spare = Self { connection, key: endpoint.key.clone() };
                    spare.send(&application, Deadline::now());
                    let for_ever = Deadline::after(Duration::MAX);
                    let connected = Instant::now();
                    let offer =
                        spare.connection.recv_while(wire::MAX_PAYLOAD, for_ever, &is_patient);
                    if let Ok(frame) = offer {
                        let (token, offer): (MaskedToken, T) =
                            wire::decode(&frame.into_data()?.payload)?;
                        return Ok((spare, token.unmask(&endpoint.key), offer));
                    }
                    if connected.elapsed() > pause {
                        pause = shortest;
                    }
                }
                Err(ConnectFailure { in_use: Some(address), wrong_key: true, .. }) => {
                    return Err(address.in_use());
                }
                Err(_) => {}
            }
            keep_waiting()?;
            std::thread::sleep(pause);
            pause = longest.min(pause * 3 / 2);
        }
    }

    /// On the contact: gives the spare the job's token and an offer.
    pub fn offer(&self, token: &Token, offer: &impl Serialize, deadline: Deadline) -> Result<()> {
        MaskedToken::new(token, &self.key).map(|token| self.send(&(token, offer), deadline))
    }

    /// If this fails, the other end is gone, which the next `receive` shows.
    pub fn send(&self, message: &impl Serialize, deadline: Deadline) {
        let _ = self.connection.send(Kind::Data, &wire::encode(message), &[], deadline);
    }

    /// If the other end is gone or late, the error is one after which both sides try again.
    pub fn receive(&self, deadline: Deadline, keep_waiting: &dyn Fn() -> bool) -> Result<Value> {
        let frame = self.connection.recv_while(wire::MAX_PAYLOAD, deadline, keep_waiting);
        wire::decode(&frame.map_err(|_| ErrorKind::EpochEnded)?.payload)
    }

    pub fn is_open(&self) -> bool {
        self.connection.is_open()
    }
}

/// A rank's listeners for spares, and the spares that wait there. Nothing here blocks.
#[derive(Default)]
pub(crate) struct WaitingSpares {
    /// Each id, with its listener if this rank has the address.
    listeners: Vec<(UniqueId, Option<Listener>)>,
    /// Each connection with its number, and with its application once that has arrived.
    spares: Vec<(u64, SpareConnection, Option<Application>)>,
    next_number: u64,
}

impl WaitingSpares {
    pub fn ids(&self) -> impl Iterator<Item = UniqueId> {
        self.listeners.iter().map(|&(id, _)| id)
    }

    pub fn listen(&mut self, id: UniqueId) {
        if !self.ids().any(|known| known == id) {
            self.listeners.push((id, None));
        }
        self.bind();
    }

    /// Tries to get each address that this rank lacks. Another rank or host may have it.
    pub fn bind(&mut self) {
        for (id, listener) in self.listeners.iter_mut().filter(|pair| pair.1.is_none()) {
            let Endpoint { addresses, key } = endpoint(id);
            *listener = Listener::at(&addresses, key).ok();
        }
    }

    /// Accepts new spares, reads their applications, and forgets those that have gone.
    pub fn update(&mut self) {
        for (id, listener) in &mut self.listeners {
            while let Some(Ok(Some((_, connection)))) =
                listener.as_mut().map(|listener| listener.accept(Deadline::now()))
            {
                self.next_number += 1;
                let spare = SpareConnection { connection, key: id.token() };
                self.spares.push((self.next_number, spare, None));
            }
        }
        self.spares.retain_mut(|(_, spare, application)| {
            let Ok(Some(frame)) = spare.connection.try_recv(MAX_APPLICATION_BYTES) else {
                return spare.is_open();
            };
            let checked = read_application(&frame.payload);
            *application = checked.inspect_err(|error| spare.connection.send_failure(error)).ok();
            application.is_some()
        });
    }

    /// The longest-waiting spares, at most one for each place that a job can have.
    pub fn applications(&self) -> Vec<(u64, Application)> {
        let all = self.spares.iter().filter_map(|(number, _, sent)| Some((*number, sent.clone()?)));
        all.take(MAX_JOB_RANKS).collect()
    }

    pub fn take(&mut self, number: u64) -> Option<SpareConnection> {
        let index = self.spares.iter().position(|spare| spare.0 == number)?;
        Some(self.spares.remove(index).1)
    }
}

fn read_application(payload: &[u8]) -> Result<Application> {
    let application: Application = wire::decode(payload)?;
    if application.version == protocol::VERSION {
        return Ok(application);
    }
    let (theirs, ours) = (application.version, protocol::VERSION);
    let reason = format!("this spare has protocol version {theirs}, but the job has {ours}");
    Err(Error::from(ErrorKind::Unsupported { reason }))
}
