//! A fixed set of processes, numbered from 0, and the calls that they make together.

mod blocking;
mod guard;
mod non_blocking;
mod queue;
mod request;
mod started;
mod subgroups;
mod tensors;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tensor_transport::communicator::Communicator;
use tensor_transport::{Link, Node, Peer};

pub(crate) use self::guard::{GroupGuard, supervise, supervise_until};
use self::queue::Queue;
pub use self::request::Request;
pub use self::started::Collective;
#[cfg(doc)]
use crate::Error;
use crate::collective::{Call, Executor, LinkKinds, NO_HOST, Planner, Topology, hash};
use crate::{GroupBuilder, ReduceOp, Result};

/// Numbers that travel with one consistency check on any link, so that sharing them needs no more
/// connections than a barrier.
const EAGER_WORDS: usize = 1024;

/// One process's membership of a group. Clones share it, and the last to be dropped leaves.
///
/// Every rank must make the same collective calls in the same order. If they differ, all fail with
/// [`Error::Mismatch`]. A failed call leaves its buffer unspecified and ends the group: later calls
/// fail at once.
#[derive(Clone)]
pub struct Group(Arc<Membership>, HandleOptions);

/// How one handle makes its calls.
#[derive(Clone, Copy)]
struct HandleOptions {
    timeout: Duration,
    queues: bool,
}

struct Membership {
    /// Held for as long as a thread is in a call.
    executor: Mutex<Executor>,
    /// Made for the first call that does not block.
    queue: OnceLock<Queue>,
    communicator: Arc<Communicator>,
    topology: Arc<Topology>,
    host_of: Vec<u64>,
    /// The communicator's id, from which subgroups make theirs.
    id: u64,
    splits: AtomicU64,
    /// How many subgroups there have been of each list of ranks, by its hash.
    subgroups: Mutex<HashMap<u64, usize>>,
    servers_built: AtomicU32,
}

impl Group {
    /// Prepares to be `rank` among `size` processes.
    pub fn builder(rank: usize, size: usize) -> GroupBuilder {
        GroupBuilder::new(rank, size)
    }

    /// Joins the job that the environment describes.
    ///
    /// # Errors
    /// As [`GroupBuilder::from_env`] and [`GroupBuilder::join`].
    pub fn from_env() -> Result<Self> {
        GroupBuilder::from_env()?.join()
    }

    /// Makes a group of `members`, and ends once all of them have. `host` stands for this rank's.
    pub(crate) fn over(node: &Node, id: u64, members: Vec<Peer>, host: u64) -> Result<Self> {
        let (timeout, queues) = (node.timeout(), false);
        let communicator = Arc::new(node.communicator(id, members)?);
        let mut host_of = vec![NO_HOST; communicator.size()];
        let rank = communicator.rank();
        let topology =
            |host_of: &[u64], limit, links| Arc::new(Topology::new(rank, host_of, limit, links));
        let combine = |topology, values: &mut [u64], op| {
            let executor = Mutex::new(Executor::new(&communicator, &topology));
            GroupGuard::new(&communicator, executor.lock()).combine(Call::JOIN, values, op)
        };
        let flat = topology(&host_of, 0, LinkKinds::default());
        host_of[rank] = host;
        for part in host_of.chunks_mut(EAGER_WORDS) {
            combine(flat.clone(), part, ReduceOp::Max)?;
        }
        // This makes the connections, and only they can tell what the links are.
        let untried = topology(&host_of, 0, LinkKinds::default());
        combine(untried.clone(), &mut [], ReduceOp::Max)?;
        let limits = untried.partners().map(|it| communicator.message_limit(it));
        let own_limit = limits.min().unwrap_or(0);
        let lacks = |link| {
            let mut partners = untried.partners().map(|it| communicator.member(it));
            u64::from(partners.all(|it| node.link_to(it) != Some(link)))
        };
        let mut least = [
            own_limit as u64,
            lacks(Link::Shm),
            lacks(Link::Rdma),
            lacks(Link::Tcp),
        ];
        combine(untried, &mut least, ReduceOp::Min)?;
        communicator.start_numbering();

        let [_, shm, rdma, tcp] = least.map(|lacks| lacks == 0);
        // The result may be only another rank's word, and buffers are sized by it.
        let limit = own_limit.min(least[0] as usize);
        let topology = topology(&host_of, limit, LinkKinds { shm, rdma, tcp });
        Ok(Self(
            Arc::new(Membership {
                executor: Mutex::new(Executor::new(&communicator, &topology)),
                queue: OnceLock::new(),
                communicator,
                topology,
                host_of,
                id,
                splits: AtomicU64::new(0),
                subgroups: Mutex::default(),
                servers_built: AtomicU32::new(0),
            }),
            HandleOptions { timeout, queues },
        ))
    }

    /// The same group, whose calls through this handle may go without progress for `timeout`.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self(self.0.clone(), HandleOptions { timeout, ..self.1 })
    }

    /// How long a call through this handle may go without progress.
    pub fn timeout(&self) -> Duration {
        self.1.timeout
    }

    /// The same group, whose calls through this handle wait for another thread's, and do not fail
    /// with [`Error::Busy`]. The program must then give the calls the same order on every rank.
    #[must_use]
    pub fn with_queueing(&self) -> Self {
        if self.0.queue.get().is_none() {
            // A call that began before there was a queue would not hold it back.
            let _between_calls = self.0.executor.lock();
            self.queue();
        }
        Self(
            self.0.clone(),
            HandleOptions {
                queues: true,
                ..self.1
            },
        )
    }

    fn queue(&self) -> &Queue {
        let new = || {
            Queue::new(
                &self.0.communicator,
                Executor::new(&self.0.communicator, &self.0.topology),
            )
        };
        self.0.queue.get_or_init(new)
    }

    /// Ends the group on every rank. Calls in flight and later ones fail with `reason`. It may be
    /// called from any thread at any time.
    pub fn abort(&self, reason: &str) {
        self.0.communicator.abort("abort", reason);
    }

    /// Waits for the started calls as dropping the last handle would: while any rank advances in
    /// them, and otherwise for a second.
    pub fn linger(&self) {
        self.0.queue.get().into_iter().for_each(Queue::linger);
    }

    /// Leaves the group now, as dropping its last handle would. Started calls first get the same
    /// time to finish.
    pub fn leave(&self) {
        self.linger();
        self.0.communicator.leave();
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.0.communicator.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.communicator.size()
    }

    /// Whether reductions add inside each host first. They do if there are several hosts, one of
    /// them has several ranks, and no rank has [turned that off](GroupBuilder::two_level).
    pub fn is_two_level(&self) -> bool {
        self.0.topology.is_two_level
    }

    /// A number that is the same on every rank, and differs between the groups of a node. Put it in
    /// the keys of sends that belong to one group.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The node under the group, for allocating tensors and for sending them to single ranks.
    pub fn transport(&self) -> &Node {
        self.0.communicator.node()
    }

    /// The handle by which the [`transport`](Self::transport) knows `rank`.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`].
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        self.planner().check_rank(rank)?;
        Ok(self.0.communicator.member(rank))
    }

    /// The ranks that this one has connected to, each with the link in use. Connections are made on
    /// first use, so a new group has only a few. [`Node::report`] says why a link was chosen.
    pub fn links(&self) -> impl Iterator<Item = (usize, Link)> {
        let others = (0..self.size()).filter(|&rank| rank != self.rank());
        others.filter_map(|rank| {
            let report = self.transport().report(self.0.communicator.member(rank))?;
            Some((rank, report.link))
        })
    }

    fn members(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<Peer> {
        let ranks = (0..self.size()).filter(|&rank| is_wanted(rank));
        ranks.map(|rank| self.0.communicator.member(rank)).collect()
    }

    fn planner(&self) -> Planner {
        Planner {
            rank: self.rank(),
            size: self.size(),
        }
    }

    /// Whether this rank knows that the group has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.0.communicator.has_failed()
    }

    /// A number for a new parameter server, which is the same on every rank.
    pub(crate) fn number_a_server(&self) -> u32 {
        self.0.servers_built.fetch_add(1, Ordering::Relaxed)
    }

    /// A second communicator among the same ranks, whose calls need no order with the group's.
    pub(crate) fn communicator_for_server(
        &self,
        number: u32,
    ) -> Result<(Arc<Communicator>, Executor)> {
        let id = hash([self.0.id as usize, number as usize]);
        let communicator = Arc::new(self.transport().communicator(id, self.members(|_| true))?);
        communicator.set_timeout(self.timeout());
        let executor = Executor::new(&communicator, &self.0.topology);
        Ok((communicator, executor))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
