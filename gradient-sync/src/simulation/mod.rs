//! Whole groups in one process, on a virtual clock.
//!
//! In unit tests these types take the place of the transport's [channels](crate::channel), so that
//! all the code above those runs as it is. Each rank has a thread, but only one runs at a time, and
//! the seed decides which, and how long each letter and transfer takes. Leases allow what they do on
//! RDMA. No rank dies and nothing is lost; calls time out when no rank can go on.

mod channel;
mod clock;
mod leases;
mod network;
mod task;
mod tests;

use std::cell::OnceCell;
use std::panic::resume_unwind;
use std::sync::Arc;

use tensor_transport::{Config, Node, Peer, Secret};

pub(crate) use self::channel::Channel;
pub(crate) use self::leases::{Borrowed, Loan, Moving, Piece};
use self::network::{Network, Traffic};
pub(crate) use self::task::Task;
use crate::Group;

thread_local! {
    /// The network that this thread is a rank of, and its number there.
    static SEAT: OnceCell<(Arc<Network>, usize)> = const { OnceCell::new() };
}

fn seat() -> (Arc<Network>, usize) {
    SEAT.with(|seat| {
        seat.get()
            .expect("this thread is no simulated rank")
            .clone()
    })
}

/// Runs `body` on every rank of a new group, and returns what each gave. `host_of` has each rank's
/// host.
pub(crate) fn simulate<T: Send>(
    host_of: &[u64],
    seed: u64,
    body: impl Fn(Group) -> T + Sync,
) -> Vec<T> {
    // It only lends its pool, and connects to nobody.
    let node = Node::builder(Config::new(Secret::new("a simulation")));
    let node = node.no_listener().build().unwrap();
    let members = Vec::from_iter((0..host_of.len()).map(peer));
    let network = Arc::new(Network::new(&members, seed));
    let rank = |number: usize| {
        let _presence = network.clock.enter(number);
        SEAT.with(|seat| drop(seat.set((network.clone(), number))));
        body(Group::over(&node, 0, members.clone(), host_of[number]).unwrap())
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..host_of.len()).map(|it| scope.spawn(move || rank(it))));
        let results = threads.into_iter().map(|thread| thread.join());
        let results = results.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)));
        results.collect()
    })
}

/// A peer with this incarnation and no address.
fn peer(number: usize) -> Peer {
    postcard::from_bytes(&postcard::to_stdvec(&(number as u64, None::<()>)).unwrap()).unwrap()
}

/// What this thread's rank sends and moves during `work`.
fn traffic_of(work: impl FnOnce()) -> Traffic {
    let (network, rank) = seat();
    *network.traffic(rank) = Traffic::default();
    work();
    network.traffic(rank).clone()
}
