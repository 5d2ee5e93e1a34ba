//! Once warm, sends and batches cost no heap allocation.

use tensor_transport::Batch;

use crate::heap::allocations_in;
use crate::support::{gathered, instant_nic, nodes, opened, scattered};

/// Queues grow whenever the background threads' timing makes them longer than before, so some
/// rounds may allocate. A cost for each operation shows in every round.
fn fewest(mut round: impl FnMut() -> usize) -> usize {
    (0..10).map(|_| round()).min().unwrap()
}

#[test]
fn small_and_large_sends_allocate_nothing() {
    let nic = instant_nic();
    let [a, b] = nodes(&nic);
    for len in [64, 1 << 20] {
        let (mut source, mut destination) = (a.zeros::<u8>([len]).ok(), b.zeros::<u8>([len]).ok());
        let mut send = || {
            let sending = a.send(b.peer(), "x", source.take().unwrap());
            let receiving = b.recv_into(a.peer(), "x", destination.take().unwrap());
            destination = Some(receiving.wait().unwrap());
            source = Some(sending.wait().unwrap());
        };
        let round = || allocations_in(|| (0..20).for_each(|_| send()));
        assert_eq!(fewest(round), 0, "{len} bytes");
    }
}

#[test]
fn a_batch_allocates_nothing_beyond_its_callers_list() {
    let nic = instant_nic();
    let nodes = nodes(&nic);
    let (_export, remote, local) = opened(&nodes, 1000 * 64);
    let (batch, mut local) = (Batch::new(scattered(1000, 64)), Some(local));
    let round = || {
        let (to_read, to_write) = (batch.clone(), batch.clone());
        allocations_in(|| {
            let read = remote.read(to_read, local.take().unwrap()).wait().unwrap();
            local = Some(remote.write(to_write, read).wait().unwrap());
        })
    };
    assert_eq!(fewest(round), 0);
    assert!(local.unwrap().as_bytes().unwrap() == gathered(1000, 64));
    assert_eq!(
        allocations_in(|| drop(std::hint::black_box(batch.clone()))),
        1
    );
}
