//! The calls that a node makes on its engine, and what must hold of their results.

use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use cm_endpoint::{Connection, Piece};

use super::{POOL, buffer, key, layout};
use crate::engine::{
    Direction, Edition, Ending, Engine, Entry, Id, Kind, Memory, Op, Target, Topic, Value, Watch,
};
use crate::fuzz::assert_printable;
use crate::idle::IdleTimer;
use crate::{Peer, Tensor};

/// What a destination holds until it is filled. Nothing else has this byte.
const UNFILLED: u8 = 0xAB;
const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct User {
    engine: Engine,
    status: std::sync::Arc<crate::engine::Status>,
    peer: Peer,
    now: Instant,
    /// Each with whether its success means that its tensor has been filled.
    started: Vec<(Id, bool)>,
    windows: Vec<Id>,
    arrivals: Vec<(Id, Option<Tensor>)>,
}

fn tensor(input: &mut Unstructured<'_>, fill: u8) -> Result<Tensor> {
    let layout = layout(input)?;
    Ok(Tensor::over(
        buffer(input, layout.byte_len(), fill)?,
        layout,
    ))
}

impl User {
    pub fn over(connection: Connection) -> Self {
        let own = postcard::from_bytes(&[0, 0]).unwrap();
        let (now, pool) = (Instant::now(), POOL.with(Clone::clone));
        let mut engine = Engine::new(own, pool, Watch::new().unwrap(), now);
        engine.accepted(connection, now);
        let peer = engine.peers()[0];
        let status = engine.open_communicator(0, [own, peer].into()).unwrap();
        Self {
            engine,
            status,
            peer,
            now,
            started: Vec::new(),
            windows: Vec::new(),
            arrivals: Vec::new(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.engine.has_connections()
    }

    pub fn call(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let (engine, peer, now) = (&mut self.engine, self.peer, self.now);
        let started = input.choose(&self.started).ok().map(|&(id, _)| id);
        match (input.arbitrary::<u8>()? % 32, started) {
            (0, Some(id)) => engine.cancel(id, now),
            (1, Some(id)) if engine.detach(id, now) => self.started.retain(|it| it.0 != id),
            (2, _) => self.now += Duration::from_secs(1),
            (3, _) => engine.abort(None, Some(0), "a reason", now),
            (4, _) => engine.drop_step(0, now),
            (5, _) => (self.windows.pop().into_iter()).for_each(|id| engine.close_window(id, true)),
            (6, _) => (self.arrivals.pop().into_iter()).for_each(|it| engine.free_pair(it.0)),
            (7, _) => drop(engine.take_letter((0, peer, 0), 1, &mut |_| ())),
            (8, _) => {
                let lent = engine.take_lease(0, peer, 0).ok().flatten();
                self.windows.extend(lent.map(|(window, _)| window));
            }
            (9, _) => {
                let mut entry = || {
                    let checksum = None;
                    tensor(input, 1).map(|tensor| Entry { tensor, checksum })
                };
                let (manifest, entries) = (entry()?, vec![entry()?]);
                engine.publish(key(input)?, Edition { manifest, entries });
            }
            _ => {
                let mut op = self.op(input)?;
                match input.arbitrary()? {
                    true => op.deadline = Some(now + TIMEOUT),
                    false => op.idle = IdleTimer::start(TIMEOUT, now),
                }
                let is_filled = matches!(op.kind, Kind::Recv { .. } | Kind::Fetch { .. });
                let id = self.engine.start(|place| *place = Some(op));
                self.started.push((id, is_filled));
            }
        }
        Ok(())
    }

    fn op(&self, input: &mut Unstructured<'_>) -> Result<Op> {
        let alone = |kind| Op::new("a call", kind, None);
        let op = |kind| alone(kind).with(self.peer);
        let source = Memory::Owned(tensor(input, 1)?);
        let destination = match input.arbitrary()? {
            true => Memory::Owned(tensor(input, UNFILLED)?),
            false => Memory::None,
        };
        let (key, target) = (key(input)?, Target::Export(Id::from_token(0)));
        Ok(match (input.arbitrary::<u8>()? % 14, self.windows.last()) {
            (0 | 1, _) => op(Kind::Send { charged: 0 }).keyed(key).over(source),
            (2 | 3, _) => op(Kind::Recv { sender: None }).keyed(key).over(destination),
            (4, _) => {
                let range = input.arbitrary::<bool>()?.then_some(2..6);
                op(Kind::Fetch { target, range }).over(destination)
            }
            (5, _) => op(Kind::Map(target)),
            (6, _) => op(Kind::Pair { broken: false }).keyed(key).over(source),
            (7, _) => op(Kind::PairWrite).keyed(key).over(source),
            (8, _) => op(Kind::Ping { retried: false }),
            (9, _) => op(Kind::Notify(vec![1])),
            (10, _) => alone(Kind::Take(
                *input.choose(&[Topic::Arrivals, Topic::Notices])?,
            )),
            (11, _) => alone(Kind::Export {
                writable: input.arbitrary()?,
                shared: input.arbitrary()?,
                expires: None,
            })
            .over(source),
            (_, None) => op(Kind::Open(target)),
            (_, Some(&window)) => Op {
                window: Some(window),
                ..op(Kind::Move {
                    direction: *input.choose(&[Direction::Read, Direction::Write])?,
                    pieces: [Piece::new(0, 0, source.len())].into(),
                    notice: input.arbitrary::<bool>()?.then(Vec::new),
                })
                .over(source)
            },
        })
    }

    /// With `has_garbled`, the peer may have sent any bytes at all.
    pub fn drive(&mut self, has_garbled: bool) {
        self.engine.service(self.now);
        for job in std::mem::take(&mut self.engine.signals.jobs) {
            (job.run)()(&mut self.engine);
        }
        self.collect(has_garbled);
    }

    fn collect(&mut self, has_garbled: bool) {
        let engine = &mut self.engine;
        let done = Vec::from_iter(self.started.extract_if(.., |it| engine.is_done(it.0)));
        for (id, is_filled) in done {
            let mut ending = Ending::NONE;
            engine.collect(id, &mut ending);
            ending.verify();
            if let Err(error) = &ending.result {
                assert_printable(error);
            } else if is_filled && !has_garbled {
                let tensor = ending.tensor.as_ref().expect("a success with no tensor");
                let first = tensor.as_bytes().unwrap().first();
                assert_ne!(first, Some(&UNFILLED), "a success with no bytes");
            }
            match ending.value {
                Value::Window { id, .. } => self.windows.push(id),
                Value::Arrival(pair) => self.arrivals.push((pair, ending.tensor)),
                _ => {}
            }
        }
        if let Some(poison) = self.status.poison() {
            assert_printable(&poison.reason);
        }
        engine.signals.chores.clear();
    }

    /// The peer has gone. Every operation ends, and every loan.
    pub fn finish(mut self, has_garbled: bool) {
        self.drive(has_garbled);
        self.engine.close(self.now);
        self.engine.disconnect();
        self.collect(has_garbled);
        assert_eq!(self.started, []);
        assert_eq!((self.engine.ops.len(), self.engine.loans.len()), (0, 0));
        assert!(!self.engine.has_outgoing());
    }
}
