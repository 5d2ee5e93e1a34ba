//! One life of a rank: its settings, and the judging of its calls.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use tensor_transport::{Node, NodeBuilder};

use crate::canaries::Canaries;
use crate::cluster::Seat;
use crate::job::{CALM_ROUND, Job, PEER_TIMEOUT};
use crate::{os, verdict};

/// What a call may take beyond its timeout: a second for a peer to let go, and the schedule's delays.
const GRACE: Duration = Duration::from_secs(2);
/// With no fault, a call that takes longer has lost its wake-up, and waited for a timer.
const PROMPT: Duration = Duration::from_millis(800);
/// No fault excuses these, as every rank runs the same correct program.
const INEXCUSABLE: [&str; 4] = [
    "broke the protocol",
    "makes no sense",
    "checksum",
    "are not a",
];

pub struct Rank {
    pub job: &'static Job,
    pub number: usize,
    seat: Seat,
    pub canaries: Canaries,
}

impl Rank {
    pub fn new(job: &'static Job, number: usize, seat: Seat) -> Self {
        Self {
            job,
            number,
            seat,
            canaries: Canaries::default(),
        }
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        (os::address_of(self.seat.host), port).into()
    }

    /// With no fault, timers are so slow that none wakes a thread in time to hide a lost wake-up.
    pub fn patience(&self, timeout: Duration) -> Duration {
        timeout * if self.job.faults.is_empty() { 15 } else { 1 }
    }

    pub fn node(&self) -> NodeBuilder {
        self.seat.node(self.patience(PEER_TIMEOUT))
    }

    /// Runs each round that this life is in time for, and then waits for every rank to have done so.
    pub fn each_round(&self, mut run: impl FnMut(usize)) {
        while let round @ ..=CALM_ROUND = self.job.meet(self.number) {
            tracing::info!(round, "STARTS");
            run(round);
        }
    }

    /// Fails the run unless `call` ends within `timeout`.
    pub fn timed<T>(&self, what: impl Display, timeout: Duration, call: impl FnOnce() -> T) -> T {
        let start = os::time_awake();
        let value = call();
        let taken = os::time_awake() - start;
        let limit = if self.job.faults.is_empty() {
            PROMPT
        } else {
            timeout + GRACE
        };
        if taken > limit {
            verdict::fail(format_args!("{what} took {taken:?}"));
        }
        value
    }

    /// Fails the run for an error that neither a fault nor the program has given cause for.
    pub fn judge<T>(&self, result: Result<T, impl Display>, may_fail: bool) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error.to_string(),
        };
        tracing::info!(error, "FAILS");
        let is_excused = may_fail || self.job.is_disturbed();
        if !is_excused || INEXCUSABLE.iter().any(|words| error.contains(words)) {
            verdict::fail(format_args!("a call failed with no cause: {error}"));
        }
        verdict::count("calls that failed with cause");
        None
    }

    /// For when every rank has finished with these nodes, and none has left.
    pub fn audit(&self, nodes: &[Node]) {
        self.canaries.audit(nodes);
        self.job.meet(self.number);
    }
}

pub fn expect_same<T: PartialEq>(what: impl Display, actual: &[T], expected: &[T]) {
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b);
        let (actual, expected) = (actual.len(), expected.len());
        verdict::fail(format_args!(
            "{what} gave wrong data: {actual} elements for {expected}, differing at {at:?}"
        ));
    }
    verdict::count("results checked");
}
