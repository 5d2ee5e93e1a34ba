//! Bad settings, and ranks whose settings differ.

use tensorverbs::{AdamW, Link, ParameterServer, ReduceOp, Sgd, bf16};

use crate::support::{Job, assert_mentions};

on_every_link!(
    a_bad_build_on_one_rank_fails_on_all,
    ranks_that_step_differently_all_fail
);

fn a_bad_build_on_one_rank_fails_on_all(link: Link) {
    Job::new(link, 3).run(|group| {
        let with = |parameters: &[(&str, usize)]| {
            let builder = ParameterServer::builder(&group).optimizer(Sgd::new(0.1));
            (parameters.iter()).fold(builder, |builder, &(name, count)| {
                builder.parameter(name, vec![0f32; count])
            })
        };
        let usual = || with(&[("w", 6), ("b", 2)]);
        let zeros = |count| group.transport().zeros::<f32>([count]).unwrap();
        let in_place =
            |weights, gradients| with(&[("w", 6)]).buffers(weights, gradients, [("b", [2])]);
        let grouped = |name, members: &[&str]| {
            usual().parameter_group(name, Sgd::new(0.1), members.iter().copied())
        };
        for (odd, problem) in [
            (
                with(&[("w", 6), ("b", 3)]),
                "\"b\" of shape [3], but on rank 0 it is \"b\" of shape [2]",
            ),
            (with(&[("b", 2), ("w", 6)]), "parameter 0 is \"b\""),
            (with(&[("w", 6)]), "parameter 1 is absent"),
            (
                with(&[("w", 6), ("b", 2), ("c", 1)]),
                "but on rank 0 it is absent",
            ),
            (
                with(&[("w", 6), ("w", 2)]),
                "two parameters are named \"w\"",
            ),
            (
                with(&[("w", 6)]).shaped_parameter("b", [2, 1], vec![0.0; 2]),
                "\"b\" of shape [2, 1]",
            ),
            (
                usual().shaped_parameter("c", [2, 3], vec![0.0; 5]),
                "shape [2, 3], but 5 values",
            ),
            (
                usual().shaped_parameter("c", [usize::MAX, 3], vec![]),
                "the shape of \"c\" is refused",
            ),
            (
                in_place(zeros(2), zeros(2)),
                "\"b\" of shape [2] in buffer 1",
            ),
            (
                in_place(zeros(2), zeros(3)),
                "gradients of \"b\" is f32[3], but its parameters make f32[2]",
            ),
            (
                in_place(zeros(2).share(), zeros(2)),
                "weights of \"b\" is read-only",
            ),
            (
                usual().optimizer(Sgd::new(f64::NAN)),
                "the learning rate must be finite",
            ),
            (
                usual().optimizer(AdamW::new(0.1)),
                "optimizer 0 is \"default\" with AdamW",
            ),
            (
                usual().optimizer(Sgd::new(0.1).weight_decay(0.5)),
                "weight_decay: 0.5",
            ),
            (
                grouped("biases", &["bias"]),
                "has \"bias\", which is no parameter",
            ),
            (
                grouped("biases", &["b", "b"]),
                "\"b\" is put in a parameter group twice",
            ),
            (grouped("default", &["b"]), "\"default\" is taken"),
            (
                usual().reduce_op(ReduceOp::Sum),
                "reduce op is sum, but on rank 0 it is avg",
            ),
            (usual().reduce_op(ReduceOp::Max), "must be avg or sum"),
            (usual().clip_norm(0.0), "clip_norm must be above 0"),
            (
                usual().clip_norm(1.0),
                "clip_norm is 1, but on rank 0 it is unset",
            ),
        ] {
            let error = if group.rank() == 2 { odd } else { usual() }
                .build()
                .unwrap_err();
            assert_eq!(error.rank(), Some(2), "{error}");
            assert_mentions(error, &["on rank 2", problem]);
        }
        let narrow = ParameterServer::<bf16>::builder(&group).compress_gradients(true);
        assert_mentions(narrow.build().unwrap_err(), &["only f32 gradients", "bf16"]);
        assert!(!with(&[]).build().unwrap().step().unwrap().is_skipped());

        let mut server = usual().build().unwrap();
        assert_mentions(
            server.set_learning_rate(-1.0).unwrap_err(),
            &["learning rate", "-1"],
        );
        assert_mentions(
            server.set_group_learning_rate("x", 1.0).unwrap_err(),
            &["\"x\"", "[\"default\"]"],
        );
        assert_mentions(server.set_loss_scale(0.0).unwrap_err(), &["loss scale"]);
        let (weights, mut gradients) = server.split().unwrap();
        assert_mentions(weights.get("x").unwrap_err(), &["no parameter named \"x\""]);
        assert_mentions(
            gradients.get_disjoint_mut(["w", "w"]).unwrap_err(),
            &["\"w\"", "twice"],
        );
        gradients.get_disjoint_mut(["b", "w"]).unwrap()[0].fill(10.0);
        server.step().unwrap();
        assert_eq!(server.weights().unwrap().get("b").unwrap(), [-1.0; 2]);
    });
}

fn ranks_that_step_differently_all_fail(link: Link) {
    Job::new(link, 2).run(|world| {
        let cases: [&[&str]; 3] = [
            &["step(server 0", "step(server 1"],
            &["rank 0 called step", "rank 1 called step", "learning rates"],
            &["rank 0 called step", "rank 1 called barrier"],
        ];
        for (case, mentions) in cases.into_iter().enumerate() {
            let group = world.split(Some(0)).unwrap().unwrap();
            let mut servers = [(); 2].map(|()| {
                let builder = ParameterServer::builder(&group).optimizer(Sgd::new(0.1));
                let builder = builder.always_overlap(true);
                builder.parameter("w", vec![0f32; 16]).build().unwrap()
            });
            let server = &mut servers[if case == 0 { group.rank() } else { 0 }];
            server.split().unwrap().1.mark_ready("w").unwrap();
            if case == 1 {
                server.set_learning_rate(group.rank() as f64).unwrap();
            }
            if case == 2 && group.rank() == 1 {
                assert_mentions(group.barrier().unwrap_err(), mentions);
            } else {
                assert_mentions(server.step().unwrap_err(), mentions);
                assert_eq!(server.weights().unwrap().get("w").unwrap(), [0.0; 16]);
            }
            world.barrier().unwrap();
        }
    });
}
