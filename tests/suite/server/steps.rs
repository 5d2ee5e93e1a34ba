//! What happens within a step: buckets that travel early, skipped steps, and the two halves.

use tensorverbs::tensor_transport::Layout;
use tensorverbs::{DType, Error, Group, Link, ParameterServer, Sgd, Tensor, bf16};

use crate::support::{Job, assert_mentions, eventually};

on_every_link!(steps_do_what_they_say);

#[test]
fn a_bucket_travels_whichever_rank_marks_it_last_and_however_late() {
    Job::new(Link::Shm, 5)
        .env("TENSORVERBS_TIMEOUT", "3")
        .run(|group| {
            let zeros = || group.transport().zeros::<f32>([5, 1000]).unwrap();
            let (rank, gradients) = (group.rank(), zeros());
            let start = gradients.as_ptr().cast::<f32>();
            let builder = ParameterServer::<f32>::builder(&group)
                .optimizer(Sgd::new(1.0))
                .always_overlap(true)
                .bucket_bytes(0);
            let mut server = builder
                .buffers(
                    zeros(),
                    gradients,
                    (0..5).map(|name| (name.to_string(), [1000])),
                )
                .build()
                .unwrap();
            let owned = server.own_range("0").unwrap().start;
            let (_, mut gradients) = server.split().unwrap();
            let mut mark = |index: usize| {
                gradients
                    .get_mut(&index.to_string())
                    .unwrap()
                    .fill(rank.pow(2) as f32);
                gradients.mark_ready(&index.to_string()).unwrap();
            };
            // Each lacks another bucket, so no round finds any, and that outlasts the timeout.
            (0..5).filter(|&index| index != rank).for_each(&mut mark);
            for last in 0..5 {
                group.barrier().unwrap();
                if last == 0 {
                    (0..4).for_each(|_| {
                        std::thread::sleep(std::time::Duration::from_millis(900));
                        group.barrier().unwrap();
                    });
                }
                if last == rank {
                    mark(last);
                }
                // SAFETY: the server keeps the tensor, and only the moment at which the value changes is in doubt.
                eventually(|| unsafe { start.add(last * 1000 + owned).read_volatile() } == 6.0);
            }
            server.step().unwrap();
            assert_eq!(server.weights().unwrap().get("4").unwrap(), [-6.0; 1000]);
        });
}

fn steps_do_what_they_say(link: Link) {
    Job::new(link, 2).run(|group| {
        a_marked_bucket_travels_while_nobody_calls_the_library(&group);
        all_ranks_skip_a_step_that_is_not_finite(&group);
        a_frameworks_optimizer_runs_between_the_halves(&group);
        master_weights_gather_what_is_too_small_for_bf16(&group);
        feedback_makes_up_for_what_compression_loses(&group);
    });
}

fn a_marked_bucket_travels_while_nobody_calls_the_library(group: &Group) {
    const COUNT: usize = 100_000;
    let zeros = || group.transport().zeros::<f32>([3, COUNT]).unwrap();
    let (rank, gradients) = (group.rank(), zeros());
    let start = gradients.as_ptr().cast::<f32>();
    let builder = ParameterServer::<f32>::builder(group)
        .optimizer(Sgd::new(1.0))
        .always_overlap(true)
        .bucket_bytes(0);
    let mut server = builder
        .buffers(
            zeros(),
            gradients,
            ["a", "b", "c"].map(|name| (name, [COUNT])),
        )
        .build()
        .unwrap();
    let last_owned = server.own_range("a").unwrap().end - 1;
    // SAFETY: the server keeps the tensor, and only the moment at which the value changes is in doubt.
    let is_averaged =
        |index| unsafe { start.add(index * COUNT + last_owned).read_volatile() } == 1.5;

    let (weights, mut gradients) = server.split().unwrap();
    // The ranks' orders differ, and "b" is the only bucket that both have marked.
    for name in [["a", "b"], ["c", "b"]][rank] {
        gradients.get_mut(name).unwrap().fill(1.0 + rank as f32);
        gradients.mark_ready(name).unwrap();
    }
    eventually(|| is_averaged(1));
    assert!(!is_averaged(0) && !is_averaged(2));
    assert!(
        weights
            .get("b")
            .unwrap()
            .iter()
            .all(|&weight| weight == 0.0)
    );
    assert_mentions(
        gradients.get_mut("b").unwrap_err(),
        &["\"b\" has been marked"],
    );
    assert_mentions(
        gradients.set_samples(3).unwrap_err(),
        &["number of samples", "marking"],
    );
    assert_mentions(gradients.zero().unwrap_err(), &["zero the gradients"]);
    group.barrier().unwrap();

    // A rank that has entered the step lets the other's buckets travel.
    let last = ["c", "a"][rank];
    gradients.accumulate(last, &[0.5; COUNT]).unwrap();
    gradients
        .accumulate(last, &[0.5 + rank as f32; COUNT])
        .unwrap();
    assert_mentions(
        gradients.accumulate(last, &[0.5]).unwrap_err(),
        &["length of 1", "100000"],
    );
    if rank == 0 {
        gradients.mark_ready(last).unwrap();
        eventually(|| is_averaged(0) && is_averaged(2));
        assert_mentions(
            server.save("unused").unwrap_err(),
            &["cannot save between marking"],
        );
    }
    server.step().unwrap();
    let (weights, _) = server.into_buffers().unwrap().remove(0);
    assert!(weights.as_slice::<f32>().unwrap() == [-1.5; 3 * COUNT]);
}

fn all_ranks_skip_a_step_that_is_not_finite(group: &Group) {
    for compresses in [false, true] {
        let builder = ParameterServer::builder(group).optimizer(Sgd::new(1.0).momentum(0.5));
        let builder = builder
            .parameter("w", vec![0f32; 100])
            .skip_non_finite(true);
        let mut server = builder.compress_gradients(compresses).build().unwrap();
        // Each bad value is on one rank, in the shard of either.
        for (bad, rank, at) in [
            (f32::NAN, 0, 99),
            (f32::INFINITY, 1, 0),
            (f32::NEG_INFINITY, 1, 99),
            (2.0, 0, 0),
        ] {
            let (_, mut gradients) = server.split().unwrap();
            gradients.get_mut("w").unwrap().fill(2.0);
            if group.rank() == rank {
                gradients.get_mut("w").unwrap()[at] = bad;
            }
            let report = server.step().unwrap();
            assert_eq!(report.is_skipped(), !bad.is_finite());
            assert_eq!(report.gradient_norm() == Some(20.0), bad.is_finite());
            let expected = if bad.is_finite() { -2.0 } else { 0.0 };
            assert_eq!(server.weights().unwrap().get("w").unwrap(), [expected; 100]);
        }
        assert_eq!(server.steps(), 4);
    }
}

fn a_frameworks_optimizer_runs_between_the_halves(group: &Group) {
    const COUNT: usize = 10_000 + 3;
    let adopt = |value: f32| {
        let buffer = group
            .transport()
            .pool()
            .registry()
            .adopt(vec![value; COUNT]);
        Tensor::from_buffer(buffer, Layout::new(DType::F32, [COUNT]).unwrap()).unwrap()
    };
    let (weights, gradients) = (
        adopt(1.0 + group.rank() as f32),
        adopt(4.0 * group.rank() as f32),
    );
    let parameters = [("w", &[100, 100][..]), ("frozen", &[3])];
    let builder = ParameterServer::<f32>::builder(group)
        .clip_norm(100.0)
        .bucket_bytes(0);
    let mut server = builder
        .buffers(weights, gradients, parameters)
        .build()
        .unwrap();
    assert_eq!(server.weights().unwrap().shape("w").unwrap(), [100, 100]);
    assert!(matches!(server.step(), Err(Error::NoOptimizer { name, .. }) if name == "w"));
    assert_mentions(
        server.hand_out_weights().unwrap_err(),
        &["before sum_gradients"],
    );

    server.split().unwrap().1.mark_absent("frozen").unwrap();
    assert_eq!(server.sum_gradients().unwrap().gradient_norm(), Some(200.0));
    assert_mentions(
        server.weights().unwrap_err(),
        &["between sum_gradients and hand_out_weights"],
    );
    assert!(server.own_part("frozen").unwrap().is_none());
    let own = server.own_range("w").unwrap();
    let part = server.own_part("w").unwrap().unwrap();
    assert_eq!((&part.range, part.weights.len()), (&own, own.len()));
    for ((weight, gradient), at) in part.weights.iter_mut().zip(part.gradients).zip(own) {
        *weight += gradient * at as f32;
    }
    server.hand_out_weights().unwrap();
    assert_eq!(server.steps(), 1);

    let (weights, _) = server.into_buffers().unwrap().remove(0);
    let weights: Vec<f32> = weights.into_buffer().unwrap().into_owner().unwrap();
    let expected = (1..=10_000).chain([1; 3]).map(|value| value as f32);
    assert!(weights.into_iter().eq(expected));
}

fn master_weights_gather_what_is_too_small_for_bf16(group: &Group) {
    let builder = ParameterServer::builder(group).optimizer(Sgd::new(1.0));
    let mut server = builder
        .parameter("w", vec![bf16::from_f32(256.0); 70])
        .build()
        .unwrap();
    server.set_loss_scale(4.0).unwrap();
    for step in 0..16 {
        server
            .split()
            .unwrap()
            .1
            .get_mut("w")
            .unwrap()
            .fill(bf16::from_f32(-1.0));
        if step % 2 == 0 {
            server.step().unwrap();
            continue;
        }
        server.sum_gradients().unwrap();
        let part = server.own_part("w").unwrap().unwrap();
        part.weights
            .iter_mut()
            .zip(part.gradients)
            .for_each(|(weight, gradient)| *weight -= gradient.to_f32() * part.scale as f32);
        server.hand_out_weights().unwrap();
    }
    assert_eq!(
        server.weights().unwrap().get("w").unwrap(),
        [bf16::from_f32(260.0); 70]
    );
}

fn feedback_makes_up_for_what_compression_loses(group: &Group) {
    let builder = ParameterServer::builder(group)
        .optimizer(Sgd::new(1.0))
        .compress_gradients(true);
    let mut server = builder.parameter("w", vec![0f32; 70]).build().unwrap();
    for _ in 0..16 {
        // By itself this rounds to 1.
        server
            .split()
            .unwrap()
            .1
            .get_mut("w")
            .unwrap()
            .fill(1.0 + 1.0 / 1024.0);
        server.step().unwrap();
    }
    assert_eq!(
        server.weights().unwrap().get("w").unwrap(),
        [-16.0 - 1.0 / 64.0; 70]
    );
}
