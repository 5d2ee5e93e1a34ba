//! Tensors on a GPU, between real processes. The ranks share device 0.
//!
//! These need a CUDA driver: a real one, or the test double. Those under `double` need the double.

/// As `on_every_link`, with every test ignored unless it is asked for.
macro_rules! with_a_gpu {
    ($($test:ident),+ $(,)?) => {
        mod shm {$(
            #[test]
            #[ignore = "needs a CUDA driver"]
            fn $test() {
                super::$test(tensorverbs::Link::Shm);
            }
        )+}

        mod tcp {$(
            #[test]
            #[ignore = "needs a CUDA driver"]
            fn $test() {
                super::$test(tensorverbs::Link::Tcp);
            }
        )+}

        mod rdma {$(
            #[test]
            #[ignore = "needs a CUDA driver and an RDMA device"]
            fn $test() {
                crate::support::packets::require(|| super::$test(tensorverbs::Link::Rdma));
            }
        )+}
    };
}

mod adopted;
#[cfg(feature = "ndarray")]
mod arrays;
mod collectives;
mod counts;
#[cfg(feature = "cli")]
mod doctor_on_double;
mod double;
mod driver;
mod example;
mod framework;
mod release;
mod server;
mod several;
mod step_counts;
mod streams;
mod transport;
mod weights;

use rustix::process::{Pid, Signal, kill_process};
use tensorverbs::tensor_transport::LinkReport;
use tensorverbs::{Gpu, Group, Link, Node, Peer, Tensor};

use crate::shortages::release::is_stopped;
use crate::support::{Job, eventually};

/// More chunks than are ever in flight, and a short last one.
const LONG: usize = (9 << 20) / 4 + 3;

/// One of two ranks.
struct Pair {
    group: Group,
    rank: usize,
    other: Peer,
    gpu: Gpu,
    host: Node,
    device: Node,
}

impl Pair {
    fn new(group: Group) -> Self {
        Self::on(group, 0)
    }

    fn on(group: Group, ordinal: usize) -> Self {
        let (gpu, host) = (Gpu::new(ordinal).unwrap(), group.transport().clone());
        Self {
            rank: group.rank(),
            other: group.peer(1 - group.rank()).unwrap(),
            device: host.with_pool(gpu.pool()),
            group,
            gpu,
            host,
        }
    }

    fn node(&self, on_device: bool) -> &Node {
        if on_device { &self.device } else { &self.host }
    }

    fn report(&self) -> LinkReport {
        self.host.report(self.other).unwrap()
    }

    /// Sends from rank 0 to rank 1, with each end on the device or not.
    fn assert_sends(&self, count: usize, ends: [bool; 2]) {
        let node = self.node(ends[self.rank]);
        let tensor = match self.rank {
            0 => node.send(self.other, "x", patterned(node, count, count)),
            _ => node.recv(self.other, "x"),
        };
        let tensor = tensor.wait().unwrap();
        assert_eq!(tensor.as_bytes().is_err(), ends[self.rank]);
        assert_pattern(&tensor, count, count);
    }
}

/// Runs `body` on two ranks that share memory: once with the signal that lets a stopped rank 1 go
/// on, and once with the one that kills it.
fn with_a_peer_that_wakes_or_dies(body: impl Fn(&Pair, Signal)) {
    for (peer_dies, signal) in [(false, Signal::CONT), (true, Signal::KILL)] {
        let job = Job::new(Link::Shm, 2);
        let job = if peer_dies { job.victim(1) } else { job };
        job.run(|group| {
            let pair = Pair::new(group);
            body(&pair, signal);
            assert_eq!(pair.group.barrier().is_err(), peer_dies);
        });
    }
}

/// Runs `work` while `process` is stopped, and then sends that `signal`.
fn while_stopped<T>(process: Pid, signal: Signal, work: impl FnOnce() -> T) -> T {
    kill_process(process, Signal::STOP).unwrap();
    eventually(|| is_stopped(process));
    let outcome = work();
    kill_process(process, signal).unwrap();
    outcome
}

fn pattern(count: usize, seed: usize) -> Vec<u32> {
    (0..count)
        .map(|at| (at as u32).wrapping_mul(0x9e37_79b9) ^ seed as u32)
        .collect()
}

fn patterned(node: &Node, count: usize, seed: usize) -> Tensor {
    node.tensor_from(&pattern(count, seed), [count]).unwrap()
}

#[track_caller]
fn assert_pattern(tensor: &Tensor, count: usize, seed: usize) {
    assert!(
        tensor.to_vec::<u32>().unwrap() == pattern(count, seed),
        "{count} elements with seed {seed}"
    );
}
