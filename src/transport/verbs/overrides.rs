//! What an operator can override.

use std::time::Duration;

use crate::base::{NameFilter, Result, env};

#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    /// The devices and ports that may be used.
    pub devices: Option<NameFilter>,
    pub gid_index: Option<u16>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub pkey_index: u16,
    /// A NIC sends a packet again after 4.096 µs times two to this power.
    pub ack_timeout: u8,
    pub retries: u8,
    pub relaxed_ordering: bool,
    /// For each pair of ports, in place of one for each member of a bond.
    pub queue_pairs: Option<u16>,
}

impl Overrides {
    pub fn from_env() -> Result<Self> {
        let number = |name: &str, range| {
            env::number_of_either([&format!("EBUF_IB_{name}"), &format!("NCCL_IB_{name}")], range)
        };
        Ok(Self {
            devices: NameFilter::from_env("EBUF_IB_DEVICES", "NCCL_IB_HCA"),
            gid_index: number("GID_INDEX", 0..=255)?,
            service_level: number("SL", 0..=15)?.unwrap_or(0) as u8,
            traffic_class: number("TC", 0..=255)?.unwrap_or(0) as u8,
            pkey_index: number("PKEY", 0..=u16::MAX)?.unwrap_or(0),
            // 18 is 1.07 s. As in NCCL, 32 or more means what 0 does.
            ack_timeout: number("TIMEOUT", 0..=u16::MAX)?
                .map_or(18, |it| if it < 32 { it as u8 } else { 0 }),
            // With 7, Soft-RoCE never gives up. NCCL's users often set more, which NICs cannot hold.
            retries: number("RETRY_CNT", 0..=u16::MAX)?.unwrap_or(6).min(7) as u8,
            relaxed_ordering: number("PCI_RELAXED_ORDERING", 0..=2)? != Some(0),
            queue_pairs: number("QPS_PER_CONNECTION", 1..=128)?,
        })
    }

    /// How long a rail may complete nothing. A NIC gives up by itself in less than half of that,
    /// unless the timeout is 0, which means never.
    pub fn completion_timeout(&self) -> Duration {
        let attempt = Duration::from_nanos(4096 << self.ack_timeout);
        (attempt * 2 * (u32::from(self.retries) + 1)).max(Duration::from_secs(20))
    }
}
