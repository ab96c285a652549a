//! Dialling the links whose TCP connections were cut, and accepting the peers that do the same.
//!
//! Both ends dial, but only the end that made the first connection makes the next. The other gets
//! through only once it is evicted, to be told so.

use std::sync::Arc;
use std::time::Duration;

use super::connection::ConnectionEnd;
use super::control_plane::{ControlPlane, State};
use super::link::{Health, LinkId};
use crate::bootstrap::redial::welcome;
use crate::bootstrap::wire::Connection;

const RETRY_PERIOD: Duration = Duration::from_millis(200);

impl State {
    fn cut_links(&self) -> Vec<LinkId> {
        let is_cut =
            |id: &LinkId| self.links.get(id).is_some_and(|it| it.redial_address().is_some());
        let is_wanted =
            !self.job_roster().said_goodbye && !self.job_roster().agreement.is_evicted();
        self.watched_links().into_iter().filter(|id| is_wanted && is_cut(id)).collect()
    }

    /// Takes the new connections that peers have dialled.
    pub fn accept_redials(&mut self) {
        while let Some((id, connection)) = self.listeners.accept() {
            let is_used = self.is_used(id);
            let is_wanted = self.links.get(&id).is_some_and(|link| {
                !(matches!(link.health, Health::Dead(_)) || (link.is_client && is_used))
            });
            if is_wanted && welcome(&connection) {
                self.reconnect(id, connection);
            }
        }
    }

    fn reconnect(&mut self, id: LinkId, connection: Connection) {
        // Frames may have been lost, so the epochs that share the link end first, also if this end
        // has not noticed the cut.
        self.end_connection(id, ConnectionEnd::Disconnected);
        self.advance();
        let connection = self.prepare(connection);
        let Some(link) = self.links.get_mut(&id).filter(|link| link.health == Health::Disconnected)
        else {
            return;
        };
        (link.connection, link.health, link.unanswered) = (Some(connection), Health::Connected, 0);
        link.last_words.clone().iter().for_each(|frame| link.post(frame));
        self.bring_up_to_date(id);
    }
}

impl ControlPlane {
    /// Starts a thread that dials for as long as any link is cut. Connecting blocks, which the
    /// watchdog must not.
    pub fn start_dialling(self: &Arc<Self>, state: &mut State) {
        if !state.is_dialling && !state.cut_links().is_empty() {
            let (plane, thread) =
                (self.clone(), std::thread::Builder::new().name("ebuf-redial".into()));
            state.is_dialling = thread.spawn(move || plane.dial()).is_ok();
        }
    }

    fn dial(&self) {
        loop {
            let mut state = self.state.lock();
            let cut = state.cut_links().into_iter();
            let addresses =
                Vec::from_iter(cut.filter_map(|id| Some((id, state.links[&id].redial_address()?))));
            state.is_dialling = !addresses.is_empty();
            drop(state);
            if addresses.is_empty() {
                return;
            }
            for (id, (ip, address)) in addresses {
                let Some(connection) = address.connect(ip, &self.token) else { continue };
                let mut state = self.state.lock();
                if state.cut_links().contains(&id) {
                    state.reconnect(id, connection);
                    self.wake_watchdog();
                }
            }
            std::thread::sleep(RETRY_PERIOD);
        }
    }
}
