//! Spares, which take lost ranks' places in a 2 x 2 grid. All ranks are threads.

use std::sync::Mutex;
use std::time::Duration;

use elastic_buffer::*;

use crate::harness::pause;
use crate::job::await_error;

const WAIT: Duration = Duration::from_secs(20);

/// One rank of an engine. Every rank's `weights` are the same.
struct Engine {
    group: Group,
    grid: GridGroups,
    tp: ElasticBuffer<Host>,
    pp: ElasticBuffer<Host>,
    weights: Vec<i32>,
    notes: String,
}

impl Engine {
    fn new(rank: usize, [id, spare_id]: &[UniqueId; 2], transport: Transport) -> Self {
        let group = Rendezvous::unique_id(rank, 4, id).timeout(WAIT).join().unwrap();
        group.job().accept_spares(spare_id).unwrap();
        let grid = group.grid(Grid::new().tensor(2).pipeline(2)).unwrap();
        let on = |group| {
            ElasticBuffer::builder(group).timeout(WAIT).collectives(1 << 16).transport(transport)
        };
        let tp = on(&grid.tensor).heap(1 << 16).num_sms(2).build(Host::new()).unwrap();
        let pp = on(&grid.pipeline).pipeline(Pipeline::new(64, 2)).build(Host::new()).unwrap();
        Self { group, grid, tp, pp, weights: (0..50_000).collect(), notes: "trained".into() }
    }

    fn of(mut place: Place) -> Self {
        let [tp, pp] = ["tensor", "pipeline"].map(|name| place.take_buffer(name).unwrap());
        let grid = place.take_grid().unwrap();
        Self { group: place.group, grid, tp, pp, weights: vec![0; 50_000], notes: String::new() }
    }

    fn copy_state(&mut self) -> Result<()> {
        let Self { pp, weights, notes, .. } = self;
        pp.copy_state(&HostStream::new(), |state| state.tensor(weights).and(state.object(notes)))
    }

    /// Sums over the first stage, passes that on, and sums again.
    fn step(&self, input: i32) -> Result<()> {
        let (stream, mut x) = (HostStream::new(), [input]);
        if self.pp.rank() == 1 {
            self.pp.pp_recv(&mut x, 0, &stream)?;
        }
        self.tp.all_reduce_in_place(&mut x, ReduceOp::Sum, &stream)?;
        assert_eq!(x, [input << (1 + self.pp.rank())]);
        if self.pp.rank() == 0 {
            self.pp.pp_send(&x, 1, &stream)?;
        }
        self.pp.barrier(&stream)
    }

    /// Checks everything that a spare should have got.
    fn check(&mut self) {
        self.copy_state().unwrap();
        assert!(self.weights.iter().copied().eq(0..50_000) && self.notes == "trained");
        self.step(5).unwrap();
        let rank = self.group.rank() as u8;
        assert_eq!(self.grid.tensor.all_gather(&[rank]).unwrap().concat(), [rank & 2, rank | 1]);
        assert_eq!(
            (self.tp.num_sms(), self.group.all_gather(&[rank]).unwrap().concat()),
            (2, vec![0, 1, 2, 3])
        );
    }
}

/// Runs four ranks and `num_spares` spares.
fn with_spares(
    (num_spares, transport): (usize, Transport),
    rank: impl Fn(Engine) + Sync,
    spare: impl Fn(usize, Spare) + Sync,
) {
    let (ids, rank, spare) = (&[(); 2].map(|()| UniqueId::new().unwrap()), &rank, &spare);
    std::thread::scope(|scope| {
        (0..num_spares)
            .for_each(|index| drop(scope.spawn(move || spare(index, Spare::new(&ids[1])))));
        (0..4).for_each(|number| {
            drop(scope.spawn(move || rank(Engine::new(number, ids, transport))))
        });
    });
}

/// Ends the victims once all ranks have got here. Gives the engine of a survivor that has heard.
fn lose(engine: Engine, victims: &[usize]) -> Option<Engine> {
    let job = engine.group.job();
    let _ = engine.group.all_gather(&[]);
    if victims.contains(&job.rank()) {
        job.crash();
        return None;
    }
    await_error(|| job.status());
    Some(engine)
}

#[test]
fn spares_get_the_groups_buffers_and_state_of_lost_ranks() {
    // Ranks 2 and 3 are a whole tensor group, and any rank may be the spares' contact.
    for victims in [&[3][..], &[0, 3], &[2, 3], &[0, 1]] {
        for transport in [Transport::Auto, Transport::Tcp] {
            let rank = |engine: Engine| {
                let job = engine.group.job();
                while job.num_spares() < victims.len() {
                    pause(5);
                }
                // A message to or from a lost rank must not reach its spare.
                engine.pp.pp_send(&[-1], 1 - engine.pp.rank(), &HostStream::new()).unwrap();
                let Some(mut engine) = lose(engine, victims) else { return };
                let recovered =
                    job.recover(&Recovery::new().completed_steps(9).wait_for_spares(WAIT)).unwrap();
                assert_eq!((&recovered.lost[..], &recovered.joined[..]), (victims, victims));
                let epoch = recovered.epoch("pipeline").unwrap();
                assert!(recovered.vacant.is_empty() && epoch.lost == epoch.joined);
                if epoch.joined.is_empty() {
                    engine.pp.pp_recv(&mut [0], 1 - engine.pp.rank(), &HostStream::new()).unwrap();
                }
                engine.check();
            };
            with_spares((victims.len(), transport), rank, |_, spare| {
                let place = spare.join(Host::new()).unwrap();
                assert_eq!(
                    (&place.recovered.joined[..], place.recovered.steps),
                    (victims, Some(9))
                );
                Engine::of(place).check();
            });
        }
    }
}

#[test]
fn a_late_spare_joins_a_running_job_with_what_was_made_since() {
    let go = Mutex::new(false);
    let rank = |engine: Engine| {
        let tensor = engine.tp.alloc::<i32>(16).unwrap();
        let Some(mut engine) = lose(engine, &[1]) else { return };
        let job = engine.group.job();
        assert_eq!((job.recover(&Recovery::new()).unwrap().vacant, job.num_spares()), (vec![1], 0));
        let later = ElasticBuffer::builder(&engine.group).name("later").build(Host::new()).unwrap();
        *go.lock().unwrap() = true;
        while job.num_spares() == 0 && job.status().is_ok() {
            pause(5);
        }
        let recovered = job.recover(&Recovery::new().only_failed()).unwrap();
        assert_eq!((recovered.lost.len(), recovered.buffers.len()), (0, [2, 0, 1, 2][job.rank()]));
        later.barrier(&HostStream::new()).unwrap();
        engine.check();
        drop(tensor);
    };
    with_spares((1, Transport::Auto), rank, |_, spare| {
        while !*go.lock().unwrap() {
            pause(5);
        }
        let mut place = spare.join(Host::new()).unwrap();
        assert_kind!(place.take_buffer::<Host>("absent"), InvalidArgument { .. });
        assert_kind!(place.take_buffer::<Cuda>("later"), InvalidArgument { .. });
        let later = place.take_buffer::<Host>("later").unwrap();
        later.barrier(&HostStream::new()).unwrap();
        let mut engine = Engine::of(place);
        engine.tp.adopt::<i32>(16).unwrap();
        engine.check();
    });
}

#[test]
fn a_spare_without_a_place_waits_until_it_gives_up() {
    let rank = |engine: Engine| {
        let Some(engine) = lose(engine, &[2]) else { return };
        let recovery = Recovery::new().wait_for_spares(Duration::from_millis(300));
        assert_eq!(engine.group.job().recover(&recovery).unwrap().vacant, [2]);
    };
    with_spares((2, Transport::Auto), rank, |index, spare| {
        let spare = spare.rank(1).timeout([Duration::from_millis(200), Duration::MAX][index]);
        std::thread::scope(|scope| {
            scope.spawn(|| (pause(500), spare.cancel()));
            let error = spare.join(Host::new()).unwrap_err();
            assert_eq!(*error.kind() == ErrorKind::Aborted, index == 1, "{error}");
        });
    });
}

#[test]
fn a_buffer_whose_ranks_are_all_new_has_no_state_to_copy() {
    let rank = |engine: Engine| {
        let Some(engine) = lose(engine, &[0, 2]) else { return };
        engine.group.job().recover(&Recovery::new().wait_for_spares(WAIT)).unwrap();
        engine.step(1).unwrap();
    };
    with_spares((2, Transport::Auto), rank, |_, spare| {
        let mut engine = Engine::of(spare.join(Host::new()).unwrap());
        // Trying again must not pass for a copy.
        (0..2).for_each(|_| drop(assert_kind!(engine.copy_state(), NoState)));
        engine.pp.mark_state_loaded().unwrap();
        engine.copy_state().and(engine.step(1)).unwrap();
    });
}

#[test]
fn spares_outlive_their_contact_and_a_survivors_mistake() {
    let (id, spare_id) = (UniqueId::new().unwrap(), UniqueId::new().unwrap());
    let spare =
        std::thread::spawn(move || Spare::new(&spare_id).join(Host::new()).unwrap().recovered);
    let rank = |rank: usize| {
        let group = Rendezvous::unique_id(rank, 2, &id).join().unwrap();
        let builder = ElasticBuffer::builder(&group).pipeline(Pipeline::new(64, 1).named_slots(1));
        let (buffer, job) = (builder.build(Host::new()).unwrap(), group.job());
        while job.num_spares() == 0 {
            (rank == 0).then(|| job.accept_spares(&spare_id).unwrap());
            pause(5);
        }
        job.accept_spares(&spare_id).unwrap();
        let slot = buffer.pp_acquire::<u8>(0, 1, 1 - rank, &HostStream::new()).unwrap();
        group.all_gather(&[]).unwrap();
        if rank == 0 {
            return job.crash();
        }
        await_error(|| job.status());
        assert_kind!(job.recover(&Recovery::new()), InvalidArgument { .. });
        drop(slot);
        assert_eq!(job.recover(&Recovery::new().wait_for_spares(WAIT)).unwrap().joined, [0]);
    };
    std::thread::scope(|scope| (0..2).for_each(|it| drop(scope.spawn(move || rank(it)))));
    assert_eq!(spare.join().unwrap().joined, [0]);
}

#[test]
fn spares_for_all_ranks_of_a_buffer_adopt_its_tensors() {
    let rank = |engine: Engine| {
        let tensors = [16, 300].map(|len| engine.tp.alloc::<i32>(len).unwrap());
        let Some(mut engine) = lose(engine, &[2, 3]) else { return };
        engine.group.job().recover(&Recovery::new().wait_for_spares(WAIT)).unwrap();
        engine.check();
        drop(tensors);
    };
    with_spares((2, Transport::Auto), rank, |_, spare| {
        let mut engine = Engine::of(spare.join(Host::new()).unwrap());
        let [second, first] = [300, 16].map(|len| engine.tp.adopt::<i32>(len).unwrap());
        assert!(first.as_ptr() < second.as_ptr());
        engine.check();
    });
}
