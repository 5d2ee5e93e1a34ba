//! Readers outside the group.

use std::thread;

use rustix::process::{Signal, getpid, kill_process};
use tensorverbs::tensor_transport::ErrorKind;
use tensorverbs::weights::{Selection, Targets};
use tensorverbs::{
    Link, Node, NodeBuilder, ParameterServer, Peer, ReduceOp, Sgd, WeightSubscriber,
};

use crate::support::Job;

on_every_link!(readers_get_one_steps_weights_and_may_vanish);

/// Fetches every tensor of some version, and returns its step.
fn read(node: &Node, trainer: Peer) -> u64 {
    loop {
        let version = node.latest(trainer, "policy").wait().unwrap();
        let tensors = match version.fetch_all().wait() {
            Err(failure) if matches!(failure.kind(), ErrorKind::Superseded { .. }) => continue,
            fetched => fetched.unwrap(),
        };
        let step: u64 = version.metadata()["step"].parse().unwrap();
        let listed = version
            .tensors()
            .map(|(name, layout)| format!("{name} {layout}"));
        assert!(listed.eq(["w f32[200, 100]", "b f32[3]"]));
        for tensor in tensors {
            assert!(
                tensor
                    .as_slice::<f32>()
                    .unwrap()
                    .iter()
                    .all(|&weight| weight == step as f32)
            );
        }
        return step;
    }
}

#[test]
fn a_subscriber_gets_a_box_from_the_ranks_shares() {
    Job::new(Link::Shm, 3).run(|group| {
        let values = Vec::from_iter((0..35).map(|it| it as f32));
        let builder = ParameterServer::builder(&group).shaped_parameter("scalar", [], vec![9f32]);
        let builder = builder.shaped_parameter("w", [5, 7], &values[..]);
        let server = builder.untrained("count", [1], vec![7i64]).build().unwrap();
        let mut publisher = group.weight_publisher("policy").unwrap();
        assert_eq!(server.publish_to(&mut publisher).unwrap(), 1);

        let node = NodeBuilder::from_env()
            .unwrap()
            .no_listener()
            .build()
            .unwrap();
        let address = publisher.leader().address().unwrap();
        let mut subscriber = WeightSubscriber::new(&node, address, "policy").unwrap();
        let mut column = node.zeros::<f64>([5, 1]).unwrap();
        let (mut scalar, mut count) = (
            node.zeros::<f32>([]).unwrap(),
            node.zeros::<i64>([1]).unwrap(),
        );
        let selection = Selection::new("w").of_whole([5, 7], [0, group.rank()]);
        let targets = Targets::new()
            .fill(&mut column, [selection])
            .tensor("scalar", &mut scalar);
        let update = subscriber
            .update(&mut targets.tensor("count", &mut count))
            .unwrap();
        assert_eq!(update.metadata["step"], "0");
        let expected = [0, 7, 14, 21, 28].map(|it| (it + group.rank()) as f64);
        assert_eq!(column.as_slice::<f64>().unwrap(), expected);
        assert_eq!(
            (
                scalar.to_vec::<f32>().unwrap(),
                count.to_vec::<i64>().unwrap()
            ),
            (vec![9.0], vec![7])
        );
        assert_eq!(publisher.wait_for_readers(3, group.timeout()).unwrap(), 3);
        group.barrier().unwrap();
    });
}

fn readers_get_one_steps_weights_and_may_vanish(link: Link) {
    Job::new(link, 3).victim(2).run(|world| {
        let trainer = world.peer(0).unwrap();
        let Some(group) = world.split((world.rank() < 2).then_some(0)).unwrap() else {
            // Nodes that no group knows come and go, and the last dies in the middle of a fetch.
            let stranger = || {
                NodeBuilder::from_env()
                    .unwrap()
                    .no_listener()
                    .build()
                    .unwrap()
            };
            let mut seen = 0;
            for _ in 0..3 {
                let (node, before) = (stranger(), seen);
                while seen == before {
                    seen = read(&node, trainer);
                }
                assert!(seen > before);
            }
            let node = stranger();
            let _fetching = node.latest(trainer, "policy").wait().unwrap().fetch_all();
            return kill_process(getpid(), Signal::KILL).unwrap();
        };
        let builder = ParameterServer::builder(&group).optimizer(Sgd::new(1.0));
        let builder = builder.shaped_parameter("w", [200, 100], vec![0f32; 20_000]);
        let mut server = builder.parameter("b", vec![0.0; 3]).build().unwrap();
        let (node, reader) = (world.transport(), world.peer(2).unwrap());
        let mut steps_after_its_death = [0];
        while steps_after_its_death[0] < 3 {
            let (_, mut gradients) = server.split().unwrap();
            for values in gradients.get_disjoint_mut(["w", "b"]).unwrap() {
                values.fill(-1.0);
            }
            server.step().unwrap();
            if group.rank() == 0 {
                assert_eq!(server.publish("policy").unwrap(), server.steps());
                steps_after_its_death[0] += u8::from(!node.report(reader).unwrap().connected);
                // A version must outlast a fetch now and then, however slow the reader.
                thread::sleep(std::time::Duration::from_millis(server.steps()));
            }
            group
                .all_reduce(&mut steps_after_its_death, ReduceOp::Max)
                .unwrap();
        }
    });
}
