//! The `moe` suite. A case is a dispatch, a combine, and then both again by the handle alone.
//! Ranks differ in their SM budgets, in using a graph, and where they may in splitting the calls.

use rand::RngExt;

use crate::harness::error::Result;
use crate::reference::data::rng;
use crate::reference::moe::{Case, Fixture, Limits, MoeMemory};
use crate::stress::session::{Prepared, Session};

const LATE_CYCLES: u64 = 200_000;

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let (plain, symmetric) = Limits::new(session.profile, session.num_ranks()).memory_bytes();
    let symmetric = session.buffer.alloc(symmetric)?;
    let plain = session.device.alloc(plain)?;
    Ok(Box::new(move |seed| {
        let memory = MoeMemory { plain, symmetric: symmetric.span() };
        let seeds = &mut rng(seed, "moe", 0);
        let (profile, num_ranks) = (session.profile, session.num_ranks());
        (0..profile.num_moe_cases).try_for_each(|index| {
            let make = if index == 0 { Case::of } else { Case::draw };
            run(session, make(profile, num_ranks, seeds.random()), memory)
        })
    }))
}

fn run(session: &Session<'_>, mut case: Case, mut memory: MoeMemory) -> Result<()> {
    let Session { device, buffer, profile, .. } = *session;
    let solution = case.solve(session.rank(), Some(&session.topology.reduce_groups));
    let fixture = Fixture::new(device, buffer, &case, &solution, &mut memory)?;
    let (shared, own) =
        (&mut rng(case.seed, "shared", 0), &mut rng(case.seed, "own", session.rank() as u64));
    let splits: [bool; 2] =
        if case.symmetric { [shared.random_ratio(1, 4); 2] } else { own.random() };
    let num_sms = if own.random_ratio(1, 4) {
        own.random_range(1..=buffer.num_sms())
    } else {
        buffer.num_sms()
    };
    let calls = |replay: bool| {
        fixture.dispatch(replay, splits[0], num_sms)?;
        fixture.combine(splits[1], num_sms)
    };
    let graph =
        if profile.graphs && own.random() { device.capture(&|| calls(false))? } else { None };
    session.sync()?;

    for replay in [false, true, false] {
        fixture.poison()?;
        device.sleep(if own.random_ratio(1, 4) { LATE_CYCLES } else { 0 })?;
        device.replay(graph.as_ref().filter(|_| !replay), &|| calls(replay))?;
        for dispatch in [true, false] {
            fixture.check(dispatch, |actual, expected, id| session.check(actual, expected, id))?;
        }
    }
    ["dispatch", "combine"].into_iter().for_each(|op| session.count(op, 3));
    session.finish_checks(&|id| fixture.describe(id))
}
