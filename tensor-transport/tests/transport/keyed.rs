//! Sends and receives that meet under a key.

use half::{bf16, f16};
use tensor_transport::{DType, ErrorKind, Layout, Link, Tensor, View};

use crate::support::*;

on_every_link!(
    simulated too:
    every_size_arrives_whichever_side_is_first,
    shapes_and_dtypes_arrive,
    a_mismatch_fails_both_ends,
    keys_meet_in_any_order_and_one_key_in_its_own,
    strided_sources_arrive_in_logical_order,
    memory_mapped_again_at_one_address_is_read_afresh,
    a_sleeping_receiver_stores_a_bounded_amount,
    many_threads_share_one_node,
);

fn every_size_arrives_whichever_side_is_first(link: Link) {
    let (a, b) = pair(link);
    for (seed, len) in [
        0,
        1,
        4096,
        16_300,
        16_400,
        32 << 10,
        67_500,
        67_700,
        (1 << 20) + 3,
    ]
    .into_iter()
    .enumerate()
    {
        let sending = a.send(b.peer(), "new", patterned(&a, len, seed));
        sync(&a, &b);
        assert!(
            !sending.is_finished(),
            "a send ends only once it is accepted"
        );
        assert_pattern(&b.recv(a.peer(), "new").wait().unwrap(), len, seed);
        assert_pattern(&sending.wait().unwrap(), len, seed);

        let into = b.zeros::<u8>([len]).unwrap();
        let address = into.as_ptr();
        let receiving = b.recv_into(a.peer(), "own", into);
        a.send_from(b.peer(), "own", &pattern(len, seed + 1))
            .unwrap();
        let into = receiving.wait().unwrap();
        assert_eq!(into.as_ptr(), address);
        assert_pattern(&into, len, seed + 1);

        // A sender that waits shares the copy, from its second large send on.
        for round in 2..4 {
            let receiving = b.recv(a.peer(), "shared");
            a.send(b.peer(), "shared", patterned(&a, len, seed + round))
                .wait()
                .unwrap();
            assert_pattern(&receiving.wait().unwrap(), len, seed + round);
        }

        let mut heap = vec![0u8; len];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                a.send_from(b.peer(), "heap", &pattern(len, seed + 4))
                    .unwrap()
            });
            b.recv_slice(a.peer(), "heap", &mut heap).unwrap();
        });
        assert_bytes(&heap, len, seed + 4);
    }
}

fn shapes_and_dtypes_arrive(link: Link) {
    let (a, b) = pair(link);
    let shapes: [&[usize]; 5] = [&[], &[0], &[1, 0, 2], &[3, 5], &[1; 32]];
    for (seed, (&dtype, shape)) in DType::ALL
        .iter()
        .flat_map(|dtype| shapes.map(|shape| (dtype, shape)))
        .enumerate()
    {
        let layout = Layout::new(dtype, shape).unwrap();
        let bytes = pattern(layout.byte_len(), seed);
        let receiving = b.recv(a.peer(), "x");
        a.send_from(b.peer(), "x", View::from_bytes(&bytes, layout).unwrap())
            .unwrap();
        let tensor = receiving.wait().unwrap();
        assert_eq!(
            (tensor.dtype(), tensor.shape(), tensor.as_bytes().unwrap()),
            (dtype, shape, &bytes[..])
        );
    }
}

fn a_mismatch_fails_both_ends(link: Link) {
    let (a, b) = pair(link);
    let cases = [
        (
            a.zeros::<f32>([4]),
            b.zeros::<i32>([4]),
            ["f32[4]", "i32[4]"],
        ),
        (
            a.zeros::<f16>([4]),
            b.zeros::<bf16>([4]),
            [" f16[4]", "bf16[4]"],
        ),
        (
            a.zeros::<f32>([6]),
            b.zeros::<f32>([14]),
            ["f32[6]", "f32[14]"],
        ),
        (
            a.zeros::<f32>([60_000]),
            b.zeros::<f32>([14]),
            ["f32[60000]", "f32[14]"],
        ),
    ];
    for (sent, into, names) in cases {
        let (sending, receiving) = (
            a.send(b.peer(), (3, "x"), sent.unwrap()),
            b.recv_into(a.peer(), (3, "x"), into.unwrap()),
        );
        for (operation, peer) in [(sending, b.peer()), (receiving, a.peer())] {
            let failure = assert_fails!(operation.wait(), ErrorKind::Mismatch { .. });
            let message = failure.to_string();
            assert!(names.iter().all(|name| message.contains(name)), "{message}");
            assert!(
                message.contains(&format!("(3, \"x\") with {peer}")),
                "{message}"
            );
            assert!(failure.into_tensor().is_some());
        }
    }
    let receiving = b.recv_into(a.peer(), "flat", b.zeros::<u8>([6]).unwrap());
    a.send_from(b.peer(), "flat", View::new(&[1u8; 6], [2, 3]).unwrap())
        .unwrap();
    assert_eq!(receiving.wait().unwrap().shape(), [2, 3]);
}

fn keys_meet_in_any_order_and_one_key_in_its_own(link: Link) {
    let (a, b) = pair(link);
    for len in [SMALL, LARGE] {
        let sends = [(1, "a"), (1, "b"), (2, "a")]
            .into_iter()
            .zip(0..)
            .map(|(key, seed)| a.send(b.peer(), key, patterned(&a, len, seed)));
        let sends = Vec::from_iter(sends);
        for (key, seed) in [((2, "a"), 2), ((1, "b"), 1), ((1, "a"), 0)] {
            assert_pattern(&b.recv(a.peer(), key).wait().unwrap(), len, seed);
        }
        sends
            .into_iter()
            .for_each(|send| drop(send.wait().unwrap()));
    }
    let len = |round: usize| [SMALL, 70_000, 7][round % 3];
    let sends = Vec::from_iter(
        (0..100).map(|round| a.send(b.peer(), "same", patterned(&a, len(round), round))),
    );
    for (round, send) in sends.into_iter().enumerate() {
        assert_pattern(&b.recv(a.peer(), "same").wait().unwrap(), len(round), round);
        send.wait().unwrap();
    }
}

fn strided_sources_arrive_in_logical_order(link: Link) {
    let (a, b) = pair(link);
    let stored = Vec::from_iter(0..10i32);
    let view = || View::from(&stored);
    let cases: [(_, &[usize], &[i32]); 4] = [
        (view().strided([3], [2], 0), &[3], &[0, 2, 4]),
        (
            view().strided([5, 2], [1, 5], 0),
            &[5, 2],
            &[0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
        ),
        (view().strided([2, 2], [0, 1], 7), &[2, 2], &[7, 8, 7, 8]),
        (view().strided([3], [-4], 9), &[3], &[9, 5, 1]),
    ];
    for (view, shape, expected) in cases {
        let receiving = b.recv(a.peer(), "x");
        a.send_from(b.peer(), "x", view.unwrap()).unwrap();
        let tensor = receiving.wait().unwrap();
        assert_eq!(
            (tensor.shape(), tensor.as_slice().unwrap()),
            (shape, expected)
        );
    }
}

fn memory_mapped_again_at_one_address_is_read_afresh(link: Link) {
    let (a, b) = pair(link);
    let mut memory = memmap2::MmapMut::map_anon(1 << 20).unwrap();
    for value in [0x11, 0x22] {
        let (start, flags) = (
            memory.as_mut_ptr().cast(),
            libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: it replaces this test's own mapping by another like it.
        let again = unsafe {
            libc::mmap(
                start,
                memory.len(),
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            )
        };
        assert_eq!(again, start);
        memory.fill(value);
        let receiving = b.recv(a.peer(), "x");
        a.send_from(b.peer(), "x", &memory[..]).unwrap();
        assert!(
            receiving
                .wait()
                .unwrap()
                .as_bytes()
                .unwrap()
                .iter()
                .all(|&byte| byte == value)
        );
    }
}

fn a_sleeping_receiver_stores_a_bounded_amount(link: Link) {
    let (a, b) = pair(link);
    let (count, len) = (700, 12_000);
    let sends =
        Vec::from_iter((0..count).map(|seed| a.send(b.peer(), "x", patterned(&a, len, seed))));
    sync(&a, &b);
    let stored = a.report(b.peer()).unwrap().copied_bytes;
    assert!(
        (3 << 20..=4 << 20).contains(&stored),
        "{stored} of {} bytes were sent ahead",
        count * len
    );
    let receives = Vec::from_iter((0..count).map(|_| b.recv(a.peer(), "x")));
    for (seed, (receive, send)) in receives.into_iter().zip(sends).enumerate() {
        assert_pattern(&receive.wait().unwrap(), len, seed);
        send.wait().unwrap();
    }
}

fn many_threads_share_one_node(link: Link) {
    let (a, b) = pair(link);
    let rounds = if link == Link::Rdma { 10 } else { 200 };
    let len = |round: usize| [SMALL, 80_000][round % 2];
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (a, b) = (&a, &b);
            scope.spawn(move || {
                for round in 0..rounds {
                    a.send(
                        b.peer(),
                        (thread, "ping"),
                        patterned(a, len(round), round + thread as usize),
                    )
                    .wait()
                    .unwrap();
                    assert_pattern(
                        &a.recv(b.peer(), (thread, "pong")).wait().unwrap(),
                        len(round),
                        round + thread as usize,
                    );
                }
            });
            scope.spawn(move || {
                for round in 0..rounds {
                    let tensor: Tensor = b.recv(a.peer(), (thread, "ping")).wait().unwrap();
                    if round % 50 == 0 {
                        // Long enough for the other side to fall asleep.
                        std::thread::sleep(std::time::Duration::from_millis(5));
                    }
                    b.send(a.peer(), (thread, "pong"), tensor).wait().unwrap();
                }
            });
        }
    });
}

mod vast {
    use super::*;

    fn beyond_32_bits(link: Link) {
        let (a, b) = pair(link);
        for len in [(1 << 31) + 1, (1 << 32) + 5] {
            let sending = a.send(b.peer(), "x", patterned(&a, len, 0));
            assert_pattern(&b.recv(a.peer(), "x").wait().unwrap(), len, 0);
            drop(sending.wait().unwrap());
            a.pool().trim();
            b.pool().trim();
        }
    }

    #[test]
    #[ignore = "needs 13 GiB of memory"]
    fn tcp() {
        beyond_32_bits(Link::Tcp);
    }

    #[test]
    #[ignore = "needs 13 GiB of memory"]
    fn shm() {
        beyond_32_bits(Link::Shm);
    }
}
