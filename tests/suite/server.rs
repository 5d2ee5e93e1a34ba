//! The parameter server, against one process that holds the whole model.

use tensorverbs::{AdamW, Error, Group, Link, Optimizer, ParameterServer, ReduceOp, Sgd};

use crate::support::model::{self, noises};
use crate::support::{Job, assert_mentions, assert_same_bits};

on_every_link!(
    training_gives_the_bits_of_one_process,
    more_ranks_than_elements_is_fine,
    a_bad_build_on_one_rank_fails_on_all,
    stepping_different_servers_is_refused,
);

/// Takes three steps with a falling learning rate, and checks every weight after each.
fn assert_trains(
    group: &Group,
    counts: &[usize],
    mut optimizer: impl Optimizer + Clone,
    op: ReduceOp,
) {
    let (rank, size) = (group.rank(), group.size());
    let mut builder = ParameterServer::builder(group).optimizer(optimizer.clone());
    if op != ReduceOp::Avg {
        builder = builder.reduce_op(op);
    }
    let mut alone = Vec::new();
    for (index, &count) in counts.iter().enumerate() {
        builder = builder.parameter(index.to_string(), noises(index, rank, count));
        let state = vec![vec![0.0; count]; optimizer.state_len()];
        alone.push((index.to_string(), noises(index, 0, count), state));
    }
    let mut server = builder.build().unwrap();

    for step in 1..=3 {
        let rate = 0.1 / step as f32;
        server.set_learning_rate(rate).unwrap();
        optimizer.set_learning_rate(rate);
        optimizer.begin_step(step as u64);
        let (_, mut gradients) = server.split().unwrap();
        for (index, (name, weights, state)) in alone.iter_mut().enumerate() {
            let (seed, count) = (100 * step + index, weights.len());
            gradients
                .get_mut(name)
                .unwrap()
                .copy_from_slice(&noises(seed, rank, count));
            let divisor = if op == ReduceOp::Avg {
                size as f32
            } else {
                1.0
            };
            let combined = Vec::from_iter(
                model::sums(seed, size, count)
                    .iter()
                    .map(|sum| sum / divisor),
            );
            let mut state = Vec::from_iter(state.iter_mut().map(Vec::as_mut_slice));
            optimizer.update(weights, &combined, &mut state);
        }
        server.step().unwrap();
        assert_eq!(server.steps(), step as u64);
        for (name, expected, _) in &alone {
            let weights = server.weights().unwrap().get(name).unwrap();
            assert_same_bits(
                weights,
                expected,
                format!("parameter {name} after step {step}"),
            );
        }
    }
}

fn training_gives_the_bits_of_one_process(link: Link) {
    for (size, largest) in [(1, 5000), (2, 600_001), (3, 120_001), (4, 5000)] {
        Job::new(link, size).run(|group| {
            assert_trains(
                &group,
                &[7, largest, 0, 1030],
                AdamW::new(1.0),
                ReduceOp::Avg,
            );
            let sgd = Sgd::new(1.0).momentum(0.9).weight_decay(0.01);
            assert_trains(&group, &[3000, 17], sgd, ReduceOp::Sum);
        });
    }
}

fn more_ranks_than_elements_is_fine(link: Link) {
    Job::new(link, 5).run(|group| {
        assert_trains(&group, &[2], AdamW::new(1.0), ReduceOp::Avg);
        assert_trains(&group, &[1, 1], Sgd::new(1.0), ReduceOp::Avg);
        assert_trains(&group, &[], AdamW::new(1.0), ReduceOp::Avg);
    });
}

fn a_bad_build_on_one_rank_fails_on_all(link: Link) {
    Job::new(link, 3).run(|group| {
        let with = |parameters: &[(&str, usize)]| {
            let builder = ParameterServer::builder(&group).optimizer(Sgd::new(0.1));
            (parameters.iter()).fold(builder, |builder, &(name, count)| {
                builder.parameter(name, vec![0.0; count])
            })
        };
        let usual = || with(&[("w", 6), ("b", 2)]);
        for (odd, problem) in [
            (
                with(&[("w", 6), ("b", 3)]),
                "\"b\" with 3 elements, but on rank 0 it is \"b\" with 2",
            ),
            (with(&[("b", 2), ("w", 6)]), "parameter 0 is \"b\""),
            (with(&[("w", 6)]), "parameter 1 is absent"),
            (
                with(&[("w", 6), ("w", 2)]),
                "two parameters are named \"w\"",
            ),
            (
                usual().optimizer(Sgd::new(f32::NAN)),
                "the learning rate must be finite",
            ),
            (
                usual().optimizer(AdamW::new(0.1)),
                "the optimizer is of another kind",
            ),
            (usual().reduce_op(ReduceOp::Sum), "reduce op differs"),
            (usual().reduce_op(ReduceOp::Max), "must be avg or sum"),
            (ParameterServer::builder(&group), "no optimizer"),
        ] {
            let error = if group.rank() == 2 { odd } else { usual() }
                .build()
                .unwrap_err();
            assert_eq!(error.rank(), Some(2), "{error}");
            assert_mentions(error, &["on rank 2", problem]);
        }

        let mut server = usual().build().unwrap();
        assert_mentions(
            server.set_learning_rate(-1.0).unwrap_err(),
            &["learning rate", "-1"],
        );
        let (weights, mut gradients) = server.split().unwrap();
        assert_mentions(weights.get("x").unwrap_err(), &["no parameter named \"x\""]);
        assert_mentions(
            gradients.get_disjoint_mut(["w", "w"]).unwrap_err(),
            &["\"w\"", "twice"],
        );
        gradients.get_disjoint_mut(["w", "b"]).unwrap()[1].fill(10.0);
        server.step().unwrap();
        assert_eq!(server.weights().unwrap().get("b").unwrap(), [-1.0; 2]);
    });
}

fn stepping_different_servers_is_refused(link: Link) {
    Job::new(link, 2).run(|group| {
        let mut servers = [(); 2].map(|()| {
            let builder = ParameterServer::builder(&group).optimizer(Sgd::new(0.1));
            builder.parameter("w", vec![0.0; 16]).build().unwrap()
        });
        let server = &mut servers[group.rank()];
        assert_mentions(server.step().unwrap_err(), &["server 0", "server 1"]);
        assert!(matches!(server.weights(), Err(Error::StepFailed)));
    });
}
