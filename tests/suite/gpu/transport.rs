//! Every way to move a tensor, with either end on the device.

use std::time::Duration;

use tensorverbs::tensor_transport::{
    Batch, Descriptor, ErrorKind, ExportOptions, Location, Piece, Publication,
};
use tensorverbs::{Link, Tensor};

use super::driver::count;
use super::{LONG, Pair, assert_pattern, pattern, patterned};
use crate::support::{Job, assert_mentions};

with_a_gpu!(tensors_move_between_any_two_places);

const ENDS: [[bool; 2]; 3] = [[true, true], [true, false], [false, true]];

fn tensors_move_between_any_two_places(link: Link) {
    Job::new(link, 2)
        .env("TENSORVERBS_CHECKSUMS", "on")
        .run(|group| {
            let pair = Pair::new(group);
            move_every_way(&pair);
            // On one host, pool memory and device memory are both within a device's reach.
            let staged = pair.report().staged_bytes;
            ENDS.into_iter()
                .for_each(|ends| pair.assert_sends(100_000, ends));
            match link {
                Link::Shm => assert_eq!(pair.report().staged_bytes, staged),
                Link::Tcp => assert_eq!(pair.report().staged_bytes, staged + 800_000),
                _ => {}
            }
            pair.group.barrier().unwrap();
        });
}

pub(super) fn move_every_way(pair: &Pair) {
    for ends in ENDS {
        for count in [0, 1, 1000, LONG] {
            pair.assert_sends(count, ends);
        }
        batches_move_pages(pair, ends);
        a_revoked_grant_keeps_late_pages_out(pair, ends);
        paired_buffers_are_filled_again_and_again(pair, ends);
    }
    slices_and_devices_meet(pair);
    published_tensors_are_fetched(pair);
    a_withdrawn_export_is_refused(pair);
    cancelled_transfers_give_their_memory_back(pair);
}

fn slices_and_devices_meet(pair: &Pair) {
    let (other, device) = (pair.other, &pair.device);
    let mut values = pattern(600_000, 1);
    if pair.rank == 0 {
        device.send_from(other, "up", &values[..]).unwrap();
        values.fill(0);
        device.recv_slice(other, "down", &mut values).unwrap();
        assert!(values == pattern(600_000, 1));
    } else {
        let tensor = device.recv(other, "up").wait().unwrap();
        assert_eq!(tensor.location(), Location::Device(pair.gpu.id()));
        assert_mentions(
            tensor.as_slice::<u32>().unwrap_err(),
            &[&pair.gpu.id().to_string(), "host cannot address"],
        );
        device.send(other, "down", tensor).wait().unwrap();
    }
}

/// Gives rank 0 the descriptor of rank 1's export.
fn share(pair: &Pair, descriptor: Option<Descriptor>) -> Descriptor {
    if let Some(descriptor) = descriptor {
        pair.host
            .send_from(pair.other, "descriptor", &descriptor.to_bytes()[..])
            .unwrap();
        return descriptor;
    }
    let bytes = pair.host.recv(pair.other, "descriptor").wait().unwrap();
    Descriptor::from_bytes(bytes.as_bytes().unwrap()).unwrap()
}

fn batches_move_pages(pair: &Pair, ends: [bool; 2]) {
    const PAGE: usize = 1001;
    const PAGES: usize = 300;
    let node = pair.node(ends[pair.rank]);
    let reversed = Vec::from_iter(pattern(PAGES * PAGE, 2).rchunks(PAGE).flatten().copied());
    if pair.rank == 1 {
        let options = ExportOptions::new().writable().shared();
        let export = node
            .export_with(node.zeros::<u32>([PAGES, PAGE]).unwrap(), options)
            .unwrap();
        share(pair, Some(export.descriptor()));
        assert_eq!(node.next_notice().wait().unwrap().bytes(), b"written");
        let mut first = [0; 4];
        export.read_bytes(0, &mut first).unwrap();
        assert_eq!(u32::from_ne_bytes(first), reversed[0]);
        export.write_bytes(0, &first).unwrap();
        (0..2).for_each(|_| pair.group.barrier().unwrap());
        return assert!(export.withdraw().wait().unwrap().to_vec::<u32>().unwrap() == reversed);
    }
    let remote = node.open(&share(pair, None)).wait().unwrap();
    let pages = || {
        Batch::new(
            (0..PAGES).map(|at| Piece::new(4 * PAGE * at, 4 * PAGE * (PAGES - 1 - at), 4 * PAGE)),
        )
    };
    remote
        .write(pages().notify(b"written"), patterned(node, PAGES * PAGE, 2))
        .wait()
        .unwrap();
    pair.group.barrier().unwrap();
    let back = remote
        .read(pages(), node.zeros::<u32>([PAGES * PAGE]).unwrap())
        .wait()
        .unwrap();
    assert_pattern(&back, PAGES * PAGE, 2);
    drop(remote);
    pair.group.barrier().unwrap();
}

fn a_revoked_grant_keeps_late_pages_out(pair: &Pair, ends: [bool; 2]) {
    const COUNT: usize = 300_000;
    let (node, options) = (
        pair.node(ends[pair.rank]),
        ExportOptions::new().writable().shared(),
    );
    let cache = node
        .export_with(patterned(node, COUNT, pair.rank), options)
        .unwrap();
    if pair.rank == 1 {
        let grant = cache.grant().unwrap();
        share(pair, Some(grant.descriptor()));
        node.next_notice().wait().unwrap();
        grant.revoke().wait().unwrap();
        cache.write_bytes(0, &vec![7; 4 * COUNT]).unwrap();
        pair.group.barrier().unwrap();
        let words = cache.withdraw().wait().unwrap().to_vec::<u32>().unwrap();
        return assert!(words == vec![0x0707_0707; COUNT]);
    }
    let remote = node.open(&share(pair, None)).wait().unwrap();
    let all = || Batch::new([Piece::new(0, 0, 4 * COUNT)]);
    remote
        .write_pages(all().notify(b"begun"), &cache)
        .wait()
        .unwrap();
    let writes = std::iter::repeat_with(|| remote.write_pages(all(), &cache).wait());
    let late = writes.filter_map(Result::err).next().unwrap();
    assert!(matches!(late.kind(), ErrorKind::LeaseEnded), "{late}");
    pair.group.barrier().unwrap();
}

#[test]
#[ignore = "needs the CUDA test double"]
fn on_the_double_a_batch_of_mapped_pages_is_one_launch_and_one_wait() {
    const PAGE: usize = 1001;
    const PAGES: usize = 600;
    Job::new(Link::Shm, 2).run(|group| {
        let pair = Pair::new(group);
        let (node, options) = (&pair.device, ExportOptions::new().writable().shared());
        let zeros = || node.zeros::<u32>([PAGES * PAGE]).unwrap();
        let export = (pair.rank == 1).then(|| node.export_with(zeros(), options).unwrap());
        let descriptor = share(&pair, export.as_ref().map(|export| export.descriptor()));
        let counts = || [c"waits", c"launches", c"copies"].map(count);
        for pages in [2, 64, PAGES].into_iter().filter(|_| pair.rank == 0) {
            let remote = node.open(&descriptor).wait().unwrap();
            let page = |at| Piece::new(4 * PAGE * at, 4 * PAGE * (PAGES - 1 - at), 4 * PAGE);
            let batch = || Batch::new((0..pages).map(page));
            let (source, target) = (patterned(node, PAGES * PAGE, pages), zeros());
            let before = counts();
            let _source = remote.write(batch(), source).wait().unwrap();
            let back = remote.read(batch(), target).wait().unwrap();
            let made: [_; 3] = std::array::from_fn(|index| counts()[index] - before[index]);
            // A long list of pages is copied to the device first.
            assert_eq!(made, [2, 2, 2 * u64::from(pages > 64)], "{pages} pages");
            let mut expected = pattern(pages * PAGE, pages);
            expected.resize(PAGES * PAGE, 0);
            assert!(back.to_vec::<u32>().unwrap() == expected);
        }
        pair.group.barrier().unwrap();
    });
}

fn paired_buffers_are_filled_again_and_again(pair: &Pair, ends: [bool; 2]) {
    const COUNT: usize = 300_001;
    let (node, name) = (pair.node(ends[pair.rank]), format!("{ends:?}"));
    let buffer = (pair.rank == 1).then(|| {
        node.pair(pair.other, &name, node.zeros::<u32>([COUNT]).unwrap())
            .unwrap()
    });
    for round in 0..3 {
        match buffer {
            None => drop(
                node.write_paired(&[pair.other], &name, patterned(node, COUNT, round))
                    .wait()
                    .unwrap(),
            ),
            Some(_) => assert_pattern(node.next_arrival().wait().unwrap().tensor(), COUNT, round),
        }
    }
    pair.group.barrier().unwrap();
}

fn published_tensors_are_fetched(pair: &Pair) {
    if pair.rank == 0 {
        let publication = Publication::new().tensor("w", patterned(&pair.device, 400_000, 3));
        pair.host
            .publish(
                "policy",
                publication.tensor("b", patterned(&pair.host, 7, 4)),
            )
            .unwrap();
    }
    for node in [&pair.host, &pair.device]
        .into_iter()
        .filter(|_| pair.rank == 1)
    {
        let tensors = node
            .latest(pair.other, "policy")
            .wait()
            .unwrap()
            .fetch_all()
            .wait()
            .unwrap();
        assert_pattern(&tensors[0], 400_000, 3);
        assert_pattern(&tensors[1], 7, 4);
    }
    pair.group.barrier().unwrap();
}

fn a_withdrawn_export_is_refused(pair: &Pair) {
    let node = &pair.device;
    let export = (pair.rank == 1).then(|| {
        node.export_with(patterned(node, 1000, 5), ExportOptions::new().shared())
            .unwrap()
    });
    let descriptor = share(pair, export.as_ref().map(|export| export.descriptor()));
    let remote = (pair.rank == 0).then(|| node.open(&descriptor).wait().unwrap());
    pair.group.barrier().unwrap();
    let withdrawn = export.map(|export| export.withdraw().wait().unwrap());
    if let Some(remote) = remote {
        let read = || {
            remote
                .read(
                    Batch::new([Piece::new(0, 0, 4000)]),
                    node.zeros::<u32>([1000]).unwrap(),
                )
                .wait()
        };
        let failure = loop {
            match read() {
                Ok(tensor) => assert_pattern(&tensor, 1000, 5),
                Err(failure) => break failure,
            }
        };
        assert!(matches!(failure.kind(), ErrorKind::LeaseEnded), "{failure}");
    }
    drop(withdrawn.map(|mut tensor| tensor.copy_from(&patterned(node, 1000, 6)).map(|()| tensor)));
    pair.group.barrier().unwrap();
}

/// Whenever either end gives up, what comes back is the caller's alone, and the link lives on.
fn cancelled_transfers_give_their_memory_back(pair: &Pair) {
    let mut kept = Vec::new();
    for (round, ends) in (0..6).zip(ENDS.into_iter().cycle()) {
        let (node, key) = (pair.node(ends[pair.rank]), (round, "cancelled"));
        let tensor = patterned(node, LONG / 2, 7);
        pair.group.barrier().unwrap();
        let operation = match pair.rank {
            0 => node.send(pair.other, key, tensor),
            _ => node.recv_into(pair.other, key, tensor),
        };
        let outcome = match round as usize % 2 == pair.rank {
            true => operation.timeout(Duration::from_micros(400 * round)).wait(),
            false => operation.timeout(Duration::from_millis(300)).wait(),
        };
        // A tensor is withheld if the peer might still write to it.
        let tensor: Option<Tensor> = outcome.map_or_else(|failure| failure.into_tensor(), Some);
        kept.extend(tensor.map(|mut tensor| {
            tensor
                .copy_from(&patterned(node, LONG / 2, 8))
                .map(|()| tensor)
                .unwrap()
        }));
    }
    pair.assert_sends(1000, [true, true]);
    assert!(kept.len() >= 4);
    kept.iter()
        .for_each(|tensor| assert_pattern(tensor, LONG / 2, 8));
}
