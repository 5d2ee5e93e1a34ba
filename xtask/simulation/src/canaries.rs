//! Finds memory that is written after a call has given it back, or that never comes back.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use tensor_transport::{LinkReport, Node, Tensor};
use zerocopy::IntoBytes;

use crate::{os, verdict};

/// For what is on its way to arrive.
const SETTLING: Duration = Duration::from_millis(200);
const CANARY: u8 = 0xab;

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

/// What the failed calls of one process have given back.
#[derive(Default)]
pub struct Canaries(Mutex<Vec<Memory>>);

impl Canaries {
    /// Overwrites memory that a call has given back, which a peer that still read it would show.
    /// After a failure it is kept, to see whether one still writes it.
    pub fn reuse(&self, mut memory: Memory, has_failed: bool) {
        memory.bytes().fill(CANARY);
        if has_failed {
            self.0.lock().unwrap().push(memory);
        }
    }

    /// Takes the memory that a failed call has kept, if it was wrongly freed.
    pub fn reuse_any(&self, node: &Node, len: usize) {
        if let Ok(tensor) = node.zeros::<u8>([len]) {
            self.reuse(Memory::Pool(tensor), true);
        }
    }

    /// For when the process has finished with these nodes.
    pub fn audit(&self, nodes: &[Node]) {
        sleep(SETTLING);
        let canaries = std::mem::take(&mut *self.0.lock().unwrap());
        for mut canary in canaries {
            if canary.bytes().iter().any(|&byte| byte != CANARY) {
                verdict::fail("memory was written after its call had given it back");
            }
        }
        for node in nodes {
            // A send whose handle was dropped keeps its tensor until its timeout.
            let deadline = os::time_awake() + node.timeout();
            while let held @ ((1.., _) | (_, 1..)) = leases_and_buffers(node) {
                if os::time_awake() > deadline {
                    verdict::fail(format_args!("{held:?} leases and buffers never came back"));
                }
                sleep(SETTLING);
            }
            reports(node).for_each(|it| verdict::count(format!("connections on {}", it.link)));
        }
    }
}

fn reports(node: &Node) -> impl Iterator<Item = LinkReport> {
    node.peers().into_iter().filter_map(|it| node.report(it))
}

fn leases_and_buffers(node: &Node) -> (u64, usize) {
    let leases = reports(node).map(|report| report.leases).sum();
    (leases, node.pool().stats().buffers)
}
