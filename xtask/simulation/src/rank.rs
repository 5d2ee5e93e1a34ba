//! One life of a rank: its settings, and the judging of its calls.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use mr_registry::{HugePages, Registry};
use tensor_transport::{Config, LinkReport, Node, NodeBuilder, Pool, RdmaConfig, Secret, Tensor};
use zerocopy::IntoBytes;

use crate::job::{CALM_ROUND, Job, PEER_TIMEOUT, TIMEOUT};
use crate::{os, verdict};

/// What a call may take beyond its timeout: a second for a peer to let go, and the schedule's delays.
const GRACE: Duration = Duration::from_secs(2);
/// With no fault, a call that takes longer has lost its wake-up, and waited for a timer.
const PROMPT: Duration = Duration::from_millis(800);
/// For what is on its way to arrive.
const SETTLING: Duration = Duration::from_millis(200);
const CANARY: u8 = 0xab;
/// No fault excuses these, as every rank runs the same correct program.
const INEXCUSABLE: [&str; 4] = [
    "broke the protocol",
    "makes no sense",
    "checksum",
    "are not a",
];

/// Memory that a call has given back, and that nothing may write any more.
pub enum Memory {
    Pool(Tensor),
    Heap(Vec<u8>),
    Floats(Vec<f32>),
}

impl Memory {
    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Pool(tensor) => tensor.as_bytes_mut().expect("it is the caller's alone"),
            Self::Heap(bytes) => bytes,
            Self::Floats(values) => values.as_mut_bytes(),
        }
    }
}

pub struct Rank {
    pub job: &'static Job,
    pub number: usize,
    nics: Vec<String>,
    canaries: Mutex<Vec<Memory>>,
}

impl Rank {
    pub fn new(job: &'static Job, number: usize, nics: Vec<String>) -> Self {
        Self {
            job,
            number,
            nics,
            canaries: Mutex::default(),
        }
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        (os::address_of(self.job.hosts[self.number]), port).into()
    }

    /// With no fault, timers are so slow that none wakes a thread in time to hide a lost wake-up.
    pub fn patience(&self, timeout: Duration) -> Duration {
        timeout * if self.job.faults.is_empty() { 15 } else { 1 }
    }

    pub fn node(&self) -> NodeBuilder {
        let config = Config::new(Secret::new("a simulation"))
            .link(self.job.link)
            .peer_timeout(self.patience(PEER_TIMEOUT))
            .rdma(RdmaConfig::default().nics(&self.nics));
        let pool = Pool::builder()
            .registry(Registry::new())
            .huge_pages(HugePages::Off);
        Node::builder(config)
            .pool(pool.first_slab_size(32 << 10).build())
            .bind(self.address(0).ip())
            .timeout(TIMEOUT)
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

    /// Overwrites memory that a call has given back, which a peer that still read it would show.
    /// After a failure it is kept, to see whether one still writes it.
    pub fn reuse(&self, mut memory: Memory, has_failed: bool) {
        memory.bytes().fill(CANARY);
        if has_failed {
            self.canaries.lock().unwrap().push(memory);
        }
    }

    /// Takes the memory that a failed call has kept, if it was wrongly freed.
    pub fn reuse_any(&self, node: &Node, len: usize) {
        if let Ok(tensor) = node.zeros::<u8>([len]) {
            self.reuse(Memory::Pool(tensor), true);
        }
    }

    /// For when every rank has finished with these nodes, and none has left.
    pub fn audit(&self, nodes: &[Node]) {
        sleep(SETTLING);
        let canaries = std::mem::take(&mut *self.canaries.lock().unwrap());
        for mut canary in canaries {
            if canary.bytes().iter().any(|&byte| byte != CANARY) {
                verdict::fail("memory was written after its call had given it back");
            }
        }
        for node in nodes {
            // A send whose handle was dropped keeps its tensor until its timeout.
            let deadline = os::time_awake() + TIMEOUT;
            while let held @ ((1.., _) | (_, 1..)) = leases_and_buffers(node) {
                if os::time_awake() > deadline {
                    verdict::fail(format_args!("{held:?} leases and buffers never came back"));
                }
                sleep(SETTLING);
            }
            reports(node).for_each(|it| verdict::count(format!("connections on {}", it.link)));
        }
        self.job.meet(self.number);
    }
}

fn reports(node: &Node) -> impl Iterator<Item = LinkReport> {
    node.peers().into_iter().filter_map(|it| node.report(it))
}

fn leases_and_buffers(node: &Node) -> (u64, usize) {
    let leases = reports(node).map(|report| report.leases).sum();
    (leases, node.pool().stats().buffers)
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
