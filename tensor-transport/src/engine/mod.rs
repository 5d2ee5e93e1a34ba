//! The state of one node, as a machine that never blocks, has no thread, and is handed the time.
//!
//! Every call that a user makes is an [`Op`]. Memory that this node has opened to a peer is a
//! loan, and a peer's memory that this node holds for longer than one operation is a window.

mod aborts;
mod chores;
mod deadlines;
mod exports;
mod fetches;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gate;
mod letters;
mod lifecycle;
mod lines;
mod links;
mod loans;
mod message;
mod op;
mod pairs;
mod peers;
mod preparation;
mod progress;
mod queues;
mod rendezvous;
mod roll_call;
mod signals;
mod spares;
mod table;
mod windows;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use cm_endpoint::{Event, Incarnation, Outcome};
use foldhash::fast::FixedState;
use hashlink::LinkedHashSet;
use mr_registry::Pool;

use self::aborts::Aborts;
pub(crate) use self::chores::{Chore, Chores};
use self::deadlines::Deadlines;
use self::exports::Shelf;
pub(crate) use self::exports::{Edition, Entry};
use self::gate::Gate;
use self::letters::Mailbox;
use self::lines::Lines;
use self::links::FlushMarks;
pub use self::links::LinkReport;
use self::links::Links;
pub(crate) use self::links::Watch;
use self::loans::Loan;
use self::message::Message;
pub(crate) use self::message::Target;
pub(crate) use self::op::{Direction, Ending, Kind, Memory, Op, Value};
use self::pairs::PairedPeer;
pub(crate) use self::peers::Dial;
pub(crate) use self::preparation::Job;
use self::queues::Queues;
pub(crate) use self::queues::Topic;
use self::rendezvous::Offered;
pub(crate) use self::roll_call::{Lateness, Status};
pub(crate) use self::signals::{Signals, Subject};
use self::spares::{Payload, Spares};
pub(crate) use self::table::Id;
use self::table::Table;
use self::windows::Windows;
use crate::tensor::LOOK_INTERVAL;
use crate::{Error, Key, Peer};

/// How often a busy node looks at its descriptors, where a peer's death shows.
const SERVICE_INTERVAL: Duration = Duration::from_millis(5);

/// How long the other connections and the tasks may wait, while one connection keeps a thread busy.
const PASS_INTERVAL: Duration = Duration::from_micros(100);

/// With a fixed seed, the same events always have the same effects in the same order. Only members
/// choose keys.
type Map<K, V> = HashMap<K, V, FixedState>;
/// A key between this node and one peer.
type Route = (Incarnation, Key);

pub(crate) struct Engine {
    own: Peer,
    pool: Pool,
    now: Instant,
    next_service: Instant,
    /// Until then, a thread may look at one connection and leave the rest alone.
    next_pass: Instant,
    next_survey: Instant,
    deadlines: Deadlines<Id>,
    closed: bool,

    links: Links,
    ops: Table<Op>,
    loans: Table<Loan>,
    /// Loans whose connection has ended, and whose holder may still be writing.
    stragglers: Vec<(Id, std::sync::Arc<cm_endpoint::Straggler>)>,
    windows: Windows,
    gate: Gate,

    recvs: Lines<Route, Id, ()>,
    /// Those that take a tensor from any peer.
    open_recvs: Lines<Key, Id, ()>,
    offers: Lines<Route, Id, (Peer, Instant, Offered)>,
    /// Whether the last large send had a thread waiting for it, which could have shared the copy.
    sender_waited: bool,
    shelves: Map<Key, Shelf>,
    /// The readers' ends of pairs that are here, and the writers'.
    pair_names: foldhash::HashSet<Route>,
    paired: Map<Route, PairedPeer>,
    mailboxes: Map<u64, Mailbox>,
    /// The communicators that nobody here has a use for, oldest first.
    ended_communicators: LinkedHashSet<u64>,
    /// The communicators with records to pass on.
    unsent_rolls: LinkedHashSet<u64>,
    /// The members of the first communicator, which is that of the whole job.
    job: std::sync::Arc<[Peer]>,
    next_wake: Option<Instant>,
    flushing: Vec<u64>,
    queues: Queues,
    aborts: Aborts,

    /// Sends, writes and notices that have not ended.
    outgoing: usize,
    /// The first of those to fail with nobody holding its handle.
    unreported: Option<Error>,

    events: Vec<Stored>,
    spares: Spares,
    pub signals: Signals,
}

/// An [`Event`], kept until the connection that reported it can be used to answer.
enum Stored {
    Message(Vec<u8>),
    Finished(Id, Outcome),
    Released(Id, bool),
    Notice(u32),
}

#[derive(Clone, Copy)]
enum Pass {
    Progress,
    Service,
    Arm,
}

/// `None` stands for never.
pub(crate) fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
}

impl Engine {
    pub fn new(own: Peer, pool: Pool, watch: Watch, now: Instant) -> Self {
        Self {
            own,
            pool,
            now,
            next_service: now + SERVICE_INTERVAL,
            next_pass: now,
            next_survey: now,
            deadlines: Deadlines::default(),
            closed: false,
            links: Links::new(watch),
            ops: Table::default(),
            loans: Table::default(),
            stragglers: Vec::new(),
            windows: Windows::default(),
            gate: Gate::default(),
            recvs: Lines::default(),
            open_recvs: Lines::default(),
            offers: Lines::default(),
            sender_waited: false,
            shelves: Map::default(),
            pair_names: Default::default(),
            paired: Map::default(),
            mailboxes: Map::default(),
            ended_communicators: LinkedHashSet::new(),
            unsent_rolls: LinkedHashSet::new(),
            job: Default::default(),
            next_wake: None,
            flushing: Vec::new(),
            queues: Queues::default(),
            aborts: Aborts::default(),
            outgoing: 0,
            unreported: None,
            events: Vec::new(),
            spares: Spares::default(),
            signals: Signals {
                node: Some(own.incarnation),
                ..Signals::default()
            },
        }
    }

    /// Does a bounded piece of work on every connection, and says whether there was any.
    pub fn progress(&mut self, now: Instant) -> bool {
        (self.now, self.next_pass) = (now, now + PASS_INTERVAL);
        let has_woken = self.wake_due(now);
        if self.needs_service(now) {
            self.service(now);
            return true;
        }
        has_woken | self.tend_gate() | self.drive_all(Pass::Progress)
    }

    pub fn needs_pass(&self, now: Instant) -> bool {
        now >= self.next_pass
    }

    fn needs_service(&self, now: Instant) -> bool {
        now >= self.next_service
            || self
                .deadlines
                .next()
                .is_some_and(|deadline| now >= deadline)
    }

    /// Makes passes until one finds work, or `looks` connections have had none.
    pub fn spin(&mut self, looks: usize) -> bool {
        (0..looks / self.links.connected.len().max(1)).any(|_| {
            std::hint::spin_loop();
            self.drive_all(Pass::Progress)
        })
    }

    /// Attends to readable descriptors and to timers.
    pub fn service(&mut self, now: Instant) {
        (self.now, self.next_service) = (now, now + SERVICE_INTERVAL);
        for via in self.links.needing_service(now) {
            self.drive(via, Pass::Service);
        }
        self.tend_gate();
        self.drive_all(Pass::Progress);
        self.tend_unconnected();
        self.collect_stragglers();
        self.expire();
        self.spread_records();
    }

    /// Prepares to sleep on the [`Watch`], and says until when. That is now if there is work.
    pub fn arm(&mut self, now: Instant) -> Option<Instant> {
        self.now = now;
        if self.drive_all(Pass::Arm) || self.gate.has_work() || !self.signals.tasks.is_empty() {
            return Some(now);
        }
        let look_again = (!self.stragglers.is_empty()).then(|| now + 10 * SERVICE_INTERVAL);
        let look_at_gate = (!self.gate.fenced.is_empty()).then(|| now + LOOK_INTERVAL);
        earliest([
            self.links.next_timer(),
            self.deadlines.next(),
            look_again,
            look_at_gate,
            self.next_wake,
            (!self.unsent_rolls.is_empty()).then_some(self.next_service),
        ])
    }

    /// How many peers compete for this host's cores.
    pub fn neighbours(&self) -> usize {
        self.links.neighbours
    }

    /// Whether any connection has bytes to move, and so needs a thread without pause.
    pub fn is_transferring(&self) -> bool {
        (self.links.connections()).any(|(_, connection)| connection.is_transferring())
    }

    fn drive_all(&mut self, pass: Pass) -> bool {
        let (mut index, mut worked) = (0, false);
        while let Some(&via) = self.links.connected.get(index) {
            worked |= self.drive(via, pass);
            index += 1;
        }
        worked | (!self.flushing.is_empty() && self.finish_flushes())
    }

    fn drive(&mut self, via: Id, pass: Pass) -> bool {
        self.drive_catching(via, pass, |_| false)
    }

    /// `catch` may take messages while they are still in the link, until any event is left for later.
    fn drive_catching(
        &mut self,
        via: Id,
        pass: Pass,
        mut catch: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let Some(connection) = self.links.connection(via) else {
            return false;
        };
        let (events, spares) = (&mut self.events, &mut self.spares);
        let store = |event: Event<'_>| {
            events.push(match event {
                Event::Message(bytes) if events.is_empty() && catch(bytes) => return,
                Event::Message(bytes) => Stored::Message(spares.copy_of(bytes)),
                Event::Finished { token, outcome, .. } => {
                    Stored::Finished(Id::from_token(token), outcome)
                }
                Event::Released {
                    token, succeeded, ..
                } => Stored::Released(Id::from_token(token), succeeded),
                Event::Notice(number) => Stored::Notice(number),
                _ => return,
            });
        };
        let mut result = match pass {
            Pass::Progress => connection.progress(store),
            Pass::Service => connection.service(self.now, store),
            Pass::Arm => connection.arm(store).map(|idle| !idle),
        };
        if !self.events.is_empty() {
            let mut events = std::mem::take(&mut self.events);
            let handled = events
                .drain(..)
                .try_for_each(|event| self.handle(via, event));
            self.events = events;
            result = handled.and(result).map(|_| true);
        }
        result.unwrap_or_else(|cause| {
            self.link_ended(via, cause);
            true
        })
    }

    fn handle(&mut self, via: Id, event: Stored) -> cm_endpoint::Result<()> {
        match event {
            Stored::Message(message) => return self.receive(via, message),
            Stored::Finished(op, outcome) => self.transfer_finished(op, outcome),
            Stored::Released(loan, succeeded) => self.loan_released(loan, succeeded),
            Stored::Notice(number) => self.pair_written(via, number),
        }
        Ok(())
    }

    fn receive(&mut self, via: Id, message: Vec<u8>) -> cm_endpoint::Result<()> {
        let malformed = cm_endpoint::Error::Protocol("a message is malformed");
        let (Ok((head, payload)), Some(from)) = (
            postcard::take_from_bytes::<Message<'_>>(&message),
            self.links.peer(via),
        ) else {
            return Err(malformed);
        };
        let start = message.len() - payload.len();
        match head {
            Message::Offer {
                op,
                key,
                layout,
                checksum,
                lease,
                can_help,
            } => {
                if lease.map_or(payload.len(), |lease| lease.len()) != layout.byte_len() {
                    return Err(malformed);
                }
                let payload = Payload { message, start };
                let offer = Offered {
                    via,
                    op,
                    layout,
                    checksum,
                    lease,
                    can_help,
                    payload,
                };
                self.offered(from, key, offer);
                return Ok(());
            }
            Message::Letter {
                communicator,
                tag,
                lease,
            } => {
                self.letter_arrived(
                    via,
                    from,
                    communicator,
                    tag,
                    lease,
                    Payload { message, start },
                );
                return Ok(());
            }
            Message::Access { layout, lease, .. } | Message::Pair { layout, lease, .. }
                if lease.len() != layout.byte_len() =>
            {
                return Err(malformed);
            }

            Message::Withdraw { op, key } => self.withdrawn(from, key, op),
            Message::Help { op, lease } => self.help(via, op, lease),
            Message::Answer { op, refusal } => {
                if self.is_running_on(op, via) {
                    if refusal.is_none() && !self.ops.get(op).is_some_and(Op::awaits_answer) {
                        return Err(malformed);
                    }
                    self.end(op, refusal.map_or(Ok(()), |refusal| Err(refusal.into())));
                }
            }
            Message::Ask {
                op,
                target,
                lasting,
            } => self.asked(via, from, op, target, lasting),
            Message::Unask { op, name } => self.unasked(via, op, name),
            Message::Access {
                op,
                grant,
                version,
                layout,
                checksum,
                lease,
            } => {
                self.granted(
                    via,
                    op,
                    fetches::Granted {
                        grant,
                        version,
                        layout,
                        checksum,
                        lease,
                    },
                );
            }
            Message::Recall { grant } => self.recalled(via, grant),
            Message::Pair {
                name,
                grant,
                layout,
                lease,
            } => self.pair_opened(via, (from.incarnation, name), grant, layout, lease),
            Message::Free { name, grant } => self.pair_freed((from.incarnation, name), grant),
            Message::Ping { op } => self.links.answer(via, op, &Ok(())),
            Message::Notice { op } => self.notified(via, from, op, payload),
            Message::Abort { step, reason } => self.peer_aborted(from, step, reason),
            Message::Poison {
                communicator,
                culprit,
                reason,
            } => self.poison(communicator, culprit, reason, true),
            Message::Leave { communicator } => self.member_left(from, communicator),
            Message::AskProgress => self.progress_asked(via),
            Message::Progress { ops, grants } => self.progress_reported(via, &ops, &grants),
            Message::Records {
                communicator,
                records,
            } => self.records_arrived(communicator, records),
        }
        self.spares.put(message);
        Ok(())
    }
}
