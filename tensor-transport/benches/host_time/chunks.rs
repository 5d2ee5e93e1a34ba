//! What one rank of a hierarchical all-reduce asks of its communicator, with 127 other hosts.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tensor_transport::communicator::{Access, Communicator, Exposed, span_of};
use tensor_transport::{Node, Result};
use verbs_core::simulated::SimulatedDevice;

use crate::support::{gathered, node, pattern, scattered};
use crate::{BYTES, Row, measure, timed};

const PEERS: usize = 127;
const TAG: u64 = 1;
/// What 400 Gb/s takes for a chunk of 256 KiB.
const TARGET: Option<f64> = Some(5243.);

fn run<T>(member: &Communicator, work: impl Future<Output = Result<T>>) -> T {
    member.block_on(work).unwrap().unwrap()
}

fn move_to(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}

/// In a round it announces a chunk to every peer, takes each one's announcement, and reads its chunk.
pub fn chunks(nic: &SimulatedDevice) -> Vec<Row> {
    let allowed = sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&it| allowed.is_set(it)));
    // The peers' threads stand for other hosts, so they keep off this rank's core.
    move_to(cores[cores.len() - 1]);
    let mut nodes = Vec::from_iter((0..PEERS).map(|_| node(nic)));
    move_to(cores[0]);
    nodes.push(node(nic));
    let members = Vec::from_iter(nodes.iter().map(Node::peer));
    let open = |node: &Node| node.communicator(0, members.clone()).unwrap();
    let (own, peers) = (
        open(&nodes[PEERS]),
        Vec::from_iter(nodes[..PEERS].iter().map(open)),
    );
    let len = PEERS * BYTES;
    let source = nodes[0].tensor_from(&pattern(len), [len]).unwrap();
    let mut target = own.node().zeros::<u8>([len]).unwrap();
    let _exposed = Vec::<Exposed>::from_iter(peers.iter().map(|peer| {
        // SAFETY: the tensor outlives the leases, and nothing writes it.
        run(peer, unsafe {
            peer.expose(PEERS, TAG, span_of(&source), Access::Read)
        })
    }));
    let windows = Vec::from_iter((0..PEERS).map(|rank| run(&own, own.attach(rank, TAG))));
    let (pieces, expected) = (scattered(PEERS, BYTES), gathered(PEERS, BYTES));
    let (announcement, mut reads) = (BYTES.to_le_bytes(), Vec::new());

    let mut exchange = |total: &mut Duration| {
        target.as_bytes_mut().unwrap().fill(0);
        for peer in &peers {
            run(peer, peer.send(PEERS, TAG, &announcement, &[]));
        }
        let round = async {
            for rank in 0..PEERS {
                own.send(rank, TAG, &announcement, &[]).await?;
            }
            for (rank, window) in windows.iter().enumerate() {
                own.recv(rank, TAG, |_| ()).await?;
                // SAFETY: the pieces lie apart, and the tensor is left alone until they have come.
                reads.push(unsafe { window.read(span_of(&target), &[pieces[rank]]) });
            }
            for read in reads.drain(..) {
                read.await?;
            }
            Ok(())
        };
        timed(total, || run(&own, round));
        assert!(target.as_bytes().unwrap() == expected);
        for peer in &peers {
            run(peer, peer.recv(PEERS, TAG, |_| ()));
        }
    };
    // The simulated NIC pins nothing, so each buffer's first use has a page fault.
    (0..64).for_each(|_| exchange(&mut Duration::default()));
    let [round] = measure(|[total]| exchange(total));
    sched_setaffinity(None, &allowed).unwrap();
    let name = "tensor-transport: a chunk among 128 hosts";
    vec![(name, round / PEERS as f64, TARGET)]
}
