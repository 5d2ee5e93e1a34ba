//! What is on its way between the ranks, and the count of it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tensor_transport::Peer;

use super::clock::{Clock, Tick};
use super::leases::Lease;
use super::task::Tasks;

/// What one rank has done.
#[derive(Clone, Debug, Default)]
pub(super) struct Traffic {
    /// The ranks that it has sent something, or whose memory it has read or written.
    pub peers: BTreeSet<usize>,
    pub letters: u64,
    pub letter_bytes: u64,
    pub leases: u64,
    pub transfers: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// One direction of a lane, between two ranks of the whole simulation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Path {
    pub communicator: u64,
    pub lane: u64,
    pub from: usize,
    pub to: usize,
}

/// Items keep their order on each path.
pub(super) struct Queues<T>(Mutex<HashMap<Path, VecDeque<(Tick, T)>>>);

impl<T> Queues<T> {
    pub fn send(&self, clock: &Clock, path: Path, item: T) {
        let entry = (clock.arrival(0, path.to), item);
        self.0.lock().entry(path).or_default().push_back(entry);
    }

    pub fn receive(&self, clock: &Clock, path: Path) -> Option<T> {
        let mut queues = self.0.lock();
        let queue = queues.get_mut(&path)?;
        queue.front().filter(|(at, _)| *at <= clock.now())?;
        queue.pop_front().map(|(_, item)| item)
    }
}

/// When a rank learns that a communicator has failed, and why.
type Poison = (Tick, Arc<str>);

/// Gives the letters that arrive in place of one that was posted.
pub(crate) type Forger = Box<dyn FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send>;

pub(super) struct Network {
    pub forger: Mutex<Forger>,
    pub clock: Clock,
    pub numbers: HashMap<Peer, usize>,
    pub letters: Queues<Vec<u8>>,
    pub leases: Queues<Arc<Lease>>,
    /// By communicator and rank.
    pub poison: Mutex<HashMap<(u64, usize), Poison>>,
    pub tasks: Vec<Tasks>,
    traffic: Vec<Mutex<Traffic>>,
}

impl Network {
    pub fn new(ranks: &[Peer], seed: u64, forger: Forger) -> Self {
        Self {
            forger: Mutex::new(forger),
            clock: Clock::new(ranks.len(), seed),
            numbers: ranks.iter().copied().zip(0..).collect(),
            letters: Queues(Mutex::default()),
            leases: Queues(Mutex::default()),
            poison: Mutex::default(),
            tasks: ranks.iter().map(|_| Tasks::default()).collect(),
            traffic: ranks.iter().map(|_| Mutex::default()).collect(),
        }
    }

    pub fn traffic(&self, rank: usize) -> MutexGuard<'_, Traffic> {
        self.traffic[rank].lock()
    }

    /// The traffic of `rank`, which is about to deal with `peer`.
    pub fn traffic_with(&self, rank: usize, peer: usize) -> MutexGuard<'_, Traffic> {
        let mut traffic = self.traffic(rank);
        traffic.peers.insert(peer);
        traffic
    }
}
