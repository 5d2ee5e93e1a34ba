//! Whole groups in one process, on a virtual clock.
//!
//! In unit tests and fuzzers these types take the place of the transport's [communicators](crate::channel), so that
//! all the code above those runs as it is. Each rank has a thread, but only one runs at a time, and
//! the seed decides which, and how long each letter and transfer takes. Leases allow what they do on
//! RDMA. No rank dies and nothing is lost; calls time out when no rank can go on.

mod channel;
mod clock;
mod leases;
mod network;
mod task;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::panic::resume_unwind;
use std::sync::Arc;

use tensor_transport::{Config, Node, Peer, Secret};

pub(crate) use self::channel::Communicator;
pub(crate) use self::leases::{Exposed, Piece, Transfer, Window};
use self::network::{Forger, Network};
pub(crate) use self::task::Task;
use crate::{Group, Result};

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
#[cfg(test)]
pub(crate) fn simulate<T: Send>(
    host_of: &[u64],
    seed: u64,
    body: impl Fn(Group) -> T + Sync,
) -> Vec<T> {
    let (honest, body) = (|letter| vec![letter], |it: Result<_>| body(it.unwrap()));
    simulate_forged(&lone_node(), host_of, seed, Box::new(honest), body)
}

/// It only lends its pool, and connects to nobody.
pub(crate) fn lone_node() -> Node {
    let node = Node::builder(Config::new(Secret::new("a simulation")));
    node.no_listener().build().unwrap()
}

/// Makes this thread the only rank of a group, for good.
pub(crate) fn alone() -> Group {
    let network = Network::new(&[peer(0)], 0, Box::new(|letter| vec![letter]));
    SEAT.with(|seat| drop(seat.set((Arc::new(network), 0))));
    Group::over(&lone_node(), 0, vec![peer(0)], 1).unwrap()
}

/// Runs `body` on every rank of a group whose letters all pass through `forger`.
pub(crate) fn simulate_forged<T: Send>(
    node: &Node,
    host_of: &[u64],
    seed: u64,
    forger: Forger,
    body: impl Fn(Result<Group>) -> T + Sync,
) -> Vec<T> {
    let members = Vec::from_iter((0..host_of.len()).map(peer));
    let network = Arc::new(Network::new(&members, seed, forger));
    let rank = |number: usize| {
        let _presence = network.clock.enter(number);
        SEAT.with(|seat| drop(seat.set((network.clone(), number))));
        body(Group::over(node, 0, members.clone(), host_of[number]))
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
#[cfg(test)]
fn traffic_of(work: impl FnOnce()) -> network::Traffic {
    let (network, rank) = seat();
    *network.traffic(rank) = Default::default();
    work();
    network.traffic(rank).clone()
}
