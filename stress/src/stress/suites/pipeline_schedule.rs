//! The pipeline suite's schedule. Every rank draws the same one from the seed.
//!
//! It cannot deadlock. A send is put off until the message that frees its slot has been received,
//! and a receive comes after its send, so running all steps in order of time never blocks. A rank
//! that runs ahead of that order only waits for steps that come earlier in it.

use std::collections::HashMap;

use rand::RngExt;

use crate::harness::profile::Profile;
use crate::reference::data::{Rng, rng};

const SPAN: u64 = 100_000_000;
const MAX_DELAY: u64 = 3_000_000;
/// How many named slots the suite uses with `mixed_calls`.
pub(crate) const NAMED_SLOTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Message {
    pub from: usize,
    pub to: usize,
    /// The named slot that it uses, or `None` for the FIFO.
    pub slot: Option<usize>,
    pub bytes: usize,
    /// How far off alignment the sender's and the receiver's tensors are.
    pub skew: [usize; 2],
    /// The receiver gives a larger tensor, and asks for the length.
    pub up_to: bool,
    pub send_time: u64,
    pub recv_time: u64,
}

/// One call of one rank: a send, a receive or both fused. The numbers index the messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Step {
    pub sleep_cycles: u64,
    pub send: Option<usize>,
    pub recv: Option<usize>,
}

pub(crate) fn messages(profile: &Profile, num_ranks: usize, seed: u64) -> Vec<Message> {
    let rng = &mut rng(seed, "messages", 0);
    let slow_rank = profile.slow_receivers.then(|| rng.random_range(0..num_ranks));
    let mut messages: Vec<Message> = Vec::with_capacity(profile.num_sends);
    while messages.len() < profile.num_sends {
        let from = rng.random_range(0..num_ranks);
        let to = (from + if rng.random() { 1 } else { num_ranks - 1 }) % num_ranks;
        let send_time = rng.random_range(0..SPAN);
        let slot = (profile.mixed_calls && rng.random_ratio(1, 5))
            .then(|| rng.random_range(0..NAMED_SLOTS));
        // A burst has one more message than `max_inflight`, so its last is held back.
        let burst = profile.bursts && rng.random_ratio(1, 16);
        let count = if burst { profile.num_max_inflight_tensors + 1 } else { 1 };
        for _ in 0..count.min(profile.num_sends - messages.len()) {
            let slowness = if slow_rank == Some(to) && rng.random() { 10 } else { 1 };
            let recv_time = send_time + slowness * rng.random_range(1..=MAX_DELAY);
            let (bytes, skew) = draw_size(profile, rng);
            let up_to = profile.mixed_calls && rng.random_ratio(1, 4);
            messages.push(Message { from, to, slot, bytes, skew, up_to, send_time, recv_time });
        }
    }
    messages.sort_by_key(|message| message.send_time);
    delay_until_slots_are_free(&mut messages, profile.num_max_inflight_tensors);
    messages
}

fn draw_size(profile: &Profile, rng: &mut Rng) -> (usize, [usize; 2]) {
    let max = profile.message_bytes();
    if !profile.random_sizes {
        return (max, [0; 2]);
    }
    let bytes = match rng.random_range(0..16) {
        0 => 0,
        1 | 2 => max,
        // Every order of magnitude is equally likely.
        _ => {
            let most = max >> rng.random_range(0..=max.max(1).ilog2());
            rng.random_range(0..=most)
        }
    };
    (bytes, [(); 2].map(|()| if rng.random_ratio(1, 4) { rng.random_range(1..16) } else { 0 }))
}

fn delay_until_slots_are_free(messages: &mut [Message], max_inflight: usize) {
    let mut queues: HashMap<_, Vec<(u64, u64)>> = HashMap::new();
    for message in messages {
        let earlier = queues.entry((message.from, message.to, message.slot)).or_default();
        let depth = if message.slot.is_some() { 1 } else { max_inflight };
        let freed = earlier.len().checked_sub(depth).map_or(0, |index| earlier[index].1 + 1);
        let (after_send, after_recv) =
            earlier.last().map_or((0, 0), |&(send, recv)| (send + 1, recv + 1));
        let delay = message.recv_time - message.send_time;
        message.send_time = message.send_time.max(freed).max(after_send);
        message.recv_time = (message.send_time + delay).max(after_recv);
        earlier.push((message.send_time, message.recv_time));
    }
}

/// A rank's steps in order of time, with sleeps that make the whole schedule `num_sleep_cycles`
/// long.
pub(crate) fn steps(messages: &[Message], profile: &Profile, rank: usize, seed: u64) -> Vec<Step> {
    let rng = &mut rng(seed, "steps", rank as u64);
    let span = messages.iter().map(|message| message.recv_time).max().unwrap_or(1);
    let cycles = |time: u64| {
        (u128::from(time) * u128::from(profile.num_sleep_cycles) / u128::from(span)) as u64
    };
    let mut events = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        events.extend((message.from == rank).then_some((message.send_time, Some(index), None)));
        events.extend((message.to == rank).then_some((message.recv_time, None, Some(index))));
    }
    events.sort_unstable();

    let mut steps: Vec<Step> = Vec::new();
    let mut slept = 0;
    for (time, send, recv) in events {
        // Fusing adjacent steps cannot deadlock, since it only lets them run in more orders.
        if let Some(last) = steps.last_mut()
            && let (Some(a), Some(b)) = (last.send.xor(send), last.recv.xor(recv))
            && last.send.is_some() != last.recv.is_some()
            && (messages[a].slot, messages[b].slot, messages[b].up_to) == (None, None, false)
            && profile.mixed_calls
            && rng.random()
        {
            (last.send, last.recv) = (Some(a), Some(b));
            continue;
        }
        steps.push(Step { sleep_cycles: cycles(time) - slept, send, recv });
        slept = cycles(time);
    }
    steps
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Runs the ranks' steps against bounded queues, and counts the messages that arrive in order.
    fn simulate(
        messages: &[Message],
        mut ranks: Vec<VecDeque<Step>>,
        max_inflight: usize,
    ) -> usize {
        let mut queues: HashMap<_, VecDeque<usize>> = HashMap::new();
        let key = |index: usize| (messages[index].from, messages[index].to, messages[index].slot);
        let (mut received, mut moved) = (0, true);
        while std::mem::take(&mut moved) {
            for steps in &mut ranks {
                let Some(step) = steps.front_mut() else { continue };
                if let Some(index) = step.send {
                    let queue = queues.entry(key(index)).or_default();
                    if queue.len() < messages[index].slot.map_or(max_inflight, |_| 1) {
                        queue.push_back(index);
                        (step.send, moved) = (None, true);
                    }
                }
                if let Some(arrived) =
                    step.recv.and_then(|index| queues.entry(key(index)).or_default().pop_front())
                {
                    assert_eq!(Some(arrived), step.recv.take());
                    (received, moved) = (received + 1, true);
                }
                if (step.send, step.recv) == (None, None) {
                    steps.pop_front();
                }
            }
        }
        received
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_schedule_deadlocks(seed: u64, num_ranks in 1..10usize, max_inflight in 1..4usize, num_sends in 0..3000usize) {
            let profile = Profile { num_sends, num_max_inflight_tensors: max_inflight, ..Default::default() };
            let messages = messages(&profile, num_ranks, seed);
            let ranks = (0..num_ranks).map(|rank| steps(&messages, &profile, rank, seed).into()).collect();
            prop_assert_eq!(simulate(&messages, ranks, max_inflight), num_sends);
        }
    }

    #[test]
    fn sleeps_add_up_to_the_span() {
        let profile = Profile { mixed_calls: false, ..Default::default() };
        let messages = messages(&profile, 4, 7);
        let slept = |rank| {
            steps(&messages, &profile, rank, 7).iter().map(|step| step.sleep_cycles).sum::<u64>()
        };
        assert_eq!((0..4).map(slept).max(), Some(profile.num_sleep_cycles));
    }
}
