//! The assignment of a rank's pipeline peers to *ports*. Channels and slots belong to a port and
//! not to its peer, so they stay where they are when the peers change.

use serde::{Deserialize, Serialize};

use crate::base::{Error, RankSet, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct P2pPeers {
    /// The number of ports.
    pub count: usize,
    /// The peer of each port that has been used. A peer stays until another needs its port.
    pub peers: Vec<usize>,
    /// The peers that this rank has declared.
    pub wanted: RankSet,
    /// Each rank that has lost its port, and that port.
    replaced: Vec<(usize, usize)>,
}

impl P2pPeers {
    /// Declares `peers`, after adding ports until there are enough for them and at least `count`.
    pub fn grown_for(mut self, peers: &[usize], count: usize) -> Result<Self> {
        self.count = self.count.max(count).max(RankSet::from_iter(peers.iter().copied()).len());
        self.declare(peers).map(|()| self)
    }

    /// Gives the unused ports to `spare` rank slots, so that no slot moves when a rank joins.
    pub fn reserve_for(&mut self, spare: RankSet) {
        let unassigned = spare.filter(|rank| self.of(rank).is_none());
        self.peers.extend(unassigned.iter().take(self.count - self.peers.len()));
    }

    /// Makes `peers` the declared peers. Each keeps its port, or gets back its former one if that
    /// is free. The others take the free ports in order.
    pub fn declare(&mut self, peers: &[usize]) -> Result<()> {
        let wanted = RankSet::from_iter(peers.iter().copied());
        if wanted.len() > self.count {
            return Err(Error::invalid(format!(
                "the pipeline was built with room for {} peers, not {}: declare spare \
                 places among them",
                self.count,
                wanted.len()
            )));
        }
        self.wanted = wanted;
        for returning in [true, false] {
            for &peer in peers {
                let is_free = |&port: &usize| {
                    self.peers.get(port).is_none_or(|&current| !wanted.contains(current))
                };
                let port = match returning {
                    _ if self.peers.contains(&peer) => None,
                    true => self.former_port(peer).filter(is_free),
                    false => (0..self.count).find(is_free),
                };
                port.into_iter().for_each(|port| self.assign(port, peer));
            }
        }
        Ok(())
    }

    fn assign(&mut self, port: usize, peer: usize) {
        self.replaced.retain(|&(rank, _)| rank != peer);
        match self.peers.get_mut(port) {
            Some(current) => self.replaced.push((std::mem::replace(current, peer), port)),
            None => self.peers.push(peer),
        }
    }

    /// The port of `peer`.
    pub fn of(&self, peer: usize) -> Option<usize> {
        self.peers.iter().position(|&current| current == peer)
    }

    fn former_port(&self, peer: usize) -> Option<usize> {
        self.replaced.iter().find(|replaced| replaced.0 == peer).map(|replaced| replaced.1)
    }

    /// The peer that holds the port that `peer` has lost.
    pub fn replacement(&self, peer: usize) -> Option<usize> {
        self.former_port(peer).map(|port| self.peers[port])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_peer_takes_a_free_port_and_a_returning_peer_its_former_one() {
        let mut ports = P2pPeers::default().grown_for(&[7, 1], 2).unwrap();
        ports.declare(&[6, 2]).unwrap();
        assert_eq!((ports.replacement(7), ports.replacement(1)), (Some(6), Some(2)));
        ports.declare(&[3, 7]).unwrap();
        assert_eq!(
            (&ports.peers[..], ports.replacement(7), ports.replacement(1)),
            (&[7, 3][..], None, Some(3))
        );
        ports.declare(&[3, 3]).unwrap();
        assert_eq!((ports.of(7), ports.wanted), (Some(0), RankSet::of(3)));
        assert!(ports.declare(&[1, 2, 3]).is_err());
    }
}
