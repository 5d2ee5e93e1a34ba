//! Once warm, a collective costs no heap allocation, and no registration.

use tensorverbs::{AdamW, Group, Link, ParameterServer, Parts, ReduceOp};

use crate::support::{Job, heap};

on_every_link!(
    warm_collectives_neither_allocate_nor_register,
    long_heap_slices_are_not_copied_in_frames_or_registered_for_each_peer,
);

#[test]
fn a_hosts_collectives_move_no_bytes_through_its_connections_but_long_pool_memory() {
    for size in [2, 3, 8] {
        Job::new(Link::Shm, size).run(|group| {
            let node = group.transport();
            let moved = || {
                let reports = node.peers().into_iter().filter_map(|it| node.report(it));
                reports
                    .map(|it| it.bytes_sent + it.bytes_received)
                    .sum::<u64>()
            };
            for count in [1, 9_001, 200_003] {
                let (mut own, mut all) = (vec![1f32; count], vec![1f32; size * count]);
                group.all_reduce(&mut all, ReduceOp::Sum).unwrap();
                group.broadcast(&mut all, size - 1).unwrap();
                (group.reduce_scatter(&all, &mut own, Parts::Even, ReduceOp::Sum)).unwrap();
                group.all_gather(&own, &mut all, Parts::Even).unwrap();
                (group.all_to_all(&all.clone(), Parts::Even, &mut all, Parts::Even)).unwrap();
                assert!(all == vec![(size * size) as f32; size * count]);
            }
            let all_gather = |count| {
                let [own, all] = [count, size * count].map(|it| node.zeros::<f32>([it]).unwrap());
                (group.start_all_gather(own, all, Parts::Even).wait()).unwrap();
            };
            all_gather(9_001);
            assert_eq!(moved(), 0);
            all_gather(200_003);
            assert!(moved() > 0);
            group.barrier().unwrap();
        });
    }
}

/// From five ranks, a shard is less than a quarter of the slice.
fn long_heap_slices_are_not_copied_in_frames_or_registered_for_each_peer(link: Link) {
    Job::new(link, 5).run(|group| {
        let mut values = vec![group.rank() as u8; 5 << 20];
        group.all_reduce(&mut values, ReduceOp::Max).unwrap();
        assert!(values == vec![4; 5 << 20]);
        values.fill(group.rank() as u8);
        group.broadcast(&mut values, 3).unwrap();
        assert!(values == vec![3; 5 << 20]);
        for (rank, _) in group.links() {
            let report = group.transport().report(group.peer(rank).unwrap()).unwrap();
            assert_eq!(report.registrations, 0);
            assert_eq!(
                report.copied_bytes > 64 << 10,
                link == Link::Tcp,
                "{report:?}"
            );
        }
        group.barrier().unwrap();
    });
}

fn warm_collectives_neither_allocate_nor_register(link: Link) {
    Job::new(link, 4)
        .on_hosts(&["a", "a", "a", "b"])
        // A rank that has waited for a part of its timeout asks where the others are, which allocates.
        .env("TENSORVERBS_TIMEOUT", "100000")
        .run(|world| {
            let [flat, two_level] =
                [3, 0].map(|absent| world.split((world.rank() != absent).then_some(0)).unwrap());
            flat.iter().chain(&two_level).for_each(assert_free);
            world.barrier().unwrap();
        });
}

fn assert_free(group: &Group) {
    const COUNT: usize = 17_001;
    let node = group.transport();
    let mut tensor = node.zeros::<f32>([COUNT]).unwrap();
    let builder = ParameterServer::builder(group).optimizer(AdamW::new(0.1));
    let builder = builder.always_overlap(true);
    let mut server = builder.parameter("w", vec![0f32; COUNT]).build().unwrap();
    let mut heap = vec![0f32; COUNT];

    // Queues grow whenever timing makes them longer than before, so some rounds do allocate.
    let mut fewest = usize::MAX;
    for _ in 0..20 {
        let mut most = [fewest as u64];
        group.all_reduce(&mut most, ReduceOp::Max).unwrap();
        if most == [0] {
            break;
        }
        let before = heap::allocations();
        for _ in 0..3 {
            group.barrier().unwrap();
            group.all_reduce(&mut heap, ReduceOp::Sum).unwrap();
            group.all_reduce(&mut heap[..10], ReduceOp::Sum).unwrap();
            group
                .all_reduce(tensor.as_mut_slice::<f32>().unwrap(), ReduceOp::Sum)
                .unwrap();
            tensor = group
                .start_all_reduce(tensor, ReduceOp::Sum)
                .wait()
                .unwrap();
            tensor = group.start_broadcast(tensor, 1).wait().unwrap();
            server.split().unwrap().1.get_mut("w").unwrap();
            server.step().unwrap();
            server.split().unwrap().1.mark_ready("w").unwrap();
            server.step().unwrap();
            let (all, own) = (
                tensor.as_mut_slice::<f32>().unwrap(),
                &mut heap[..COUNT / 3],
            );
            group.reduce(all, ReduceOp::Sum, 2).unwrap();
            group
                .reduce_scatter(all, own, Parts::Even, ReduceOp::Sum)
                .unwrap();
            group.all_gather(own, all, Parts::Even).unwrap();
        }
        fewest = fewest.min(heap::allocations() - before);
    }
    assert_eq!(fewest, 0);
    for (rank, _) in group.links() {
        let report = node.report(group.peer(rank).unwrap()).unwrap();
        assert_eq!(report.registrations, 0);
    }
    group.barrier().unwrap();
}
