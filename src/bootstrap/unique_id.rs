//! The 128 bytes by which ranks, newcomers and spares find each other.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};

use super::broker::{self, Broker};
use super::host_info::HostInfo;
use super::root::{OWN_NAME, resolve};
use super::token::{Token, random};
use crate::base::{Error, Result, env};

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
        let (Self(mut bytes), mut address) = (Self::new()?, resolve(address)?[0]);
        if address.ip() == OWN_NAME {
            address.set_ip(HostInfo::here()?.addresses().next().unwrap_or(address.ip()));
        }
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

    pub(super) fn broker(&self) -> Option<Broker> {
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
