//! One rank of the job that has the weights.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::protocol::{Client, Reply, Request, malformed, request_key};
use super::service::Service;
use super::shards::WeightSet;
use super::snapshot::Snapshot;
use super::waiting::{block_on, within};
use crate::{Error, ErrorKind, Node, Peer, Result};

/// Publishes versions of a model under a name, together with the other ranks of its job. Subscribers
/// need only rank 0's address. A node may have one publisher of each name.
///
/// Dropping it withdraws its versions, and fails the updates that are under way.
pub struct WeightPublisher {
    client: Client,
    service: Service,
    leader: Peer,
    rank: usize,
    size: usize,
    /// How often `publish` has been called, and the number of the last version.
    serial: u64,
    number: u64,
}

impl WeightPublisher {
    /// A publisher that has all the weights itself.
    ///
    /// # Errors
    /// If the name is too long, or the node accepts no connections.
    pub fn new(node: &Node, name: &str) -> Result<Self> {
        Self::of_rank(node, name, node.peer(), 0, 1)
    }

    /// One of `size` ranks. `leader` is the node of rank 0.
    ///
    /// # Errors
    /// As [`new`](Self::new), and if there is no such rank.
    pub fn of_rank(
        node: &Node,
        name: &str,
        leader: Peer,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let refuse = |why: String| Err(ErrorKind::Weights(why.into()).into());
        if rank >= size {
            return refuse(format!("there is no rank {rank} among {size} publishers"));
        } else if node.peer().address().is_none() {
            return refuse("a publisher's node must accept connections".into());
        }
        let client = Client::new(node, name)?;
        Ok(Self {
            service: Service::start(&client.node, request_key(name)?)?,
            client,
            leader,
            rank,
            size,
            serial: 0,
            number: 0,
        })
    }

    /// The node of rank 0, whose address subscribers need.
    pub fn leader(&self) -> Peer {
        self.leader
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks publish together.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Copies this rank's shards to host memory, and returns the version's number once every rank
    /// has. The tensors may then change. It never waits for subscribers.
    ///
    /// # Errors
    /// [`ErrorKind::Weights`] on every rank if their shards do not make whole tensors, or one lacks
    /// the memory. The version before then stays the newest. It also fails if a rank is missing at
    /// the node's timeout.
    pub fn publish(&mut self, weights: &WeightSet<'_>) -> Result<u64> {
        let shared = &self.service.shared;
        self.serial += 1;
        let casts = std::mem::take(&mut *shared.casts.lock());
        let listing =
            Snapshot::take(&self.client.node, weights, &casts).map(|(snapshot, listing)| {
                (shared.snapshots.lock()).insert(self.serial, Arc::new(Mutex::new(snapshot)));
                listing
            });
        let request = Request::Add {
            rank: self.rank,
            size: self.size,
            serial: self.serial,
            listing: listing.map_err(|error| error.to_string()),
        };
        match self.ask("publish", request, self.client.node.timeout()) {
            Ok(Reply::Published(number, needed)) => {
                shared
                    .snapshots
                    .lock()
                    .retain(|serial, _| needed.contains(serial));
                self.number = number;
                Ok(number)
            }
            Ok(_) => Err(malformed()),
            Err(error) => {
                // After any other error, the version may have been made all the same.
                if let ErrorKind::Weights(_) = error.kind() {
                    shared.snapshots.lock().remove(&self.serial);
                }
                Err(error)
            }
        }
    }

    /// Waits until there are at least `count` subscribers and all have the last version, and returns
    /// how many there are. Each rank of a reading job counts, from its first update until it is
    /// dropped or dies. Any of the ranks may call it.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`], or if rank 0 is gone.
    pub fn wait_for_readers(&self, count: usize, timeout: Duration) -> Result<usize> {
        let request = Request::AwaitReaders {
            number: self.number,
            count,
        };
        match self.ask("wait for readers", request, timeout)? {
            Reply::Readers(count) => Ok(count),
            _ => Err(malformed()),
        }
    }

    fn ask(&self, operation: &'static str, request: Request, timeout: Duration) -> Result<Reply> {
        let call = within(timeout, self.client.call(self.leader, request));
        let timed_out = || Err(Error::from(ErrorKind::Timeout(timeout)));
        block_on(async { call.await.unwrap_or_else(timed_out) }).map_err(|error| {
            self.client.abandon(self.leader, false);
            error.during(operation)
        })
    }
}

impl fmt::Debug for WeightPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightPublisher(rank {} of {})", self.rank, self.size)
    }
}
