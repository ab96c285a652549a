//! Reading a link, and handing each frame to its roster or group.

use super::agreement::DeathProof;
use super::connection::{ConnectionEnd, JOB_ID, Tag};
use super::control_plane::{Introduction, JOB, State};
use super::link::{Health, LinkId};
use super::process::PeerProcess;
use super::publish::state_frame;
use crate::base::{RankSet, Result};
use crate::bootstrap::wire;
use crate::bootstrap::wire::{Frame, Kind};

impl State {
    /// Reads all that has arrived on a link.
    pub fn read(&mut self, id: LinkId) {
        while let Some(link) =
            self.links.get_mut(&id).filter(|link| link.health == Health::Connected)
            && let Some(connection) = link.active()
        {
            let end = match connection.read() {
                Ok(None) => return self.hear_from(id),
                Ok(Some(frame)) => match self.handle_frame(id, frame) {
                    Ok(()) => continue,
                    Err(error) => {
                        tracing::warn!(%error, "a control connection is given up");
                        ConnectionEnd::Broken
                    }
                },
                Err(end) => end,
            };
            self.end_connection(id, end);
        }
    }

    pub fn end_connection(&mut self, id: LinkId, end: ConnectionEnd) {
        let health = match end {
            ConnectionEnd::ClosedByPeer | ConnectionEnd::CutShort
                if self.links.get(&id).is_some_and(|link| !link.is_introduced) =>
            {
                Health::Disconnected
            }
            ConnectionEnd::ClosedByPeer => Health::Dead(DeathProof::LocalClose),
            ConnectionEnd::CutShort => Health::Dead(DeathProof::ProcessEnded),
            ConnectionEnd::Disconnected => Health::Disconnected,
            ConnectionEnd::Broken => Health::Broken,
        };
        if let Some(link) = self.links.get_mut(&id) {
            link.connection.take_if(|connection| health != Health::Broken || !connection.is_unix);
        }
        self.set_health(id, health);
    }

    fn hear_from(&mut self, id: LinkId) {
        self.set_health(id, Health::Connected);
        let Some(link) = self.links.get_mut(&id) else { return };
        link.unanswered = 0;
        if link.is_behind {
            self.bring_up_to_date(id);
        }
    }

    /// Sends a peer all of our states, and our inventory.
    pub fn bring_up_to_date(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.is_behind = false;
        for roster in self.rosters.values().filter(|roster| !roster.said_goodbye) {
            let Some(peer) = roster.peer_of(id) else { continue };
            if roster.overlay.is_some() {
                roster.send_all_news(RankSet::of(peer), &mut self.links);
            } else if let Some(link) = self.links.get_mut(&id) {
                link.post(&state_frame(roster.id, &roster.agreement));
            }
        }
        let job = &self.rosters[&JOB];
        if let Some((peer, link)) = job.peer_of(id).zip(self.links.get_mut(&id)) {
            self.job.info.inventories[job.rank].frames().for_each(|frame| link.post(&frame));
            self.job.notices.behind.set(peer, true);
            self.send_notices();
        }
    }

    fn handle_frame(&mut self, id: LinkId, mut frame: Frame) -> Result<()> {
        let (tag, job_rank) = (Tag::strip(&mut frame)?, self.job_roster().peer_of(id));
        let Some(link) = self.links.get_mut(&id) else { return Ok(()) };
        match frame.kind {
            Kind::Heartbeat => link.heartbeat = Some(wire::decode(&frame.payload)?),
            Kind::Introduction => {
                let Introduction { process, return_address } = wire::decode(&frame.payload)?;
                let addresses = link.connection.as_ref().and_then(|it| it.socket.addresses());
                link.return_address = addresses.map(|[_, theirs]| theirs).zip(return_address);
                (link.process, link.is_introduced) = (process.and_then(PeerProcess::find), true);
            }
            Kind::Inventory => {
                if let Some(job_rank) = job_rank {
                    self.job.info.inventories[job_rank]
                        .apply(tag.id, wire::decode(&frame.payload)?);
                }
            }
            Kind::Notices if job_rank.is_some() => {
                self.job.notices.merge(&wire::decode_directly(&frame.payload)?)
            }
            Kind::Inquiry if job_rank.is_some() => self.answer_inquiry(id, tag),
            Kind::Answer if job_rank.is_some() => self.take_answer(tag, &frame.payload)?,
            Kind::Goodbye if tag.id == JOB_ID => {
                link.connection = None;
                self.set_health(id, Health::Dead(DeathProof::Goodbye));
            }
            _ => {
                if frame.kind == Kind::Goodbye && link.return_address.is_some() {
                    link.post(&Tag::of(tag.id).encode(Kind::GoodbyeRead, &[], 0));
                }
                match self.job.groups.get_mut(&tag.id).zip(job_rank) {
                    None => self.hand_to_roster(id, tag, frame)?,
                    Some((group, rank)) => match frame.kind {
                        Kind::Goodbye => group.left = group.left.or(RankSet::of(rank)),
                        _ => group.frames.entry(rank).or_default().push_back((tag.view, frame)),
                    },
                }
            }
        }
        Ok(())
    }

    /// A frame is dropped if its roster is gone or lacks the sender. Set-up makes sure that both
    /// ends have each other before either sends one that matters.
    fn hand_to_roster(&mut self, link: LinkId, tag: Tag, frame: Frame) -> Result<()> {
        let rosters = self.rosters.values_mut().filter(|roster| roster.id == tag.id);
        let Some((peer, roster)) = rosters.filter_map(|it| Some((it.peer_of(link)?, it))).last()
        else {
            return Ok(());
        };
        match frame.kind {
            Kind::State => roster.agreement.receive(peer, wire::decode(&frame.payload)?),
            Kind::News => {
                if let Some(overlay) = &mut roster.overlay {
                    overlay.receive(
                        peer,
                        &wire::decode_directly(&frame.payload)?,
                        &mut roster.agreement,
                    );
                }
            }
            Kind::Goodbye | Kind::GoodbyeRead => roster.hear_goodbye(peer),
            _ if roster.said_goodbye => {}
            _ => roster.deliver(peer, tag.view, frame),
        }
        Ok(())
    }
}
