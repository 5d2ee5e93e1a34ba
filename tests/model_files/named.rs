//! `fetch --name`, from a trainer.

use std::fs;
use std::path::Path;
use std::process::Child;

use safetensors::SafeTensors;
use tensorverbs::tensor_transport::weights::{Shard, WeightPublisher, WeightSet};
use tensorverbs::{Config, Node, Publication, Secret};

use crate::support::{KEY, assert_ends, fetch};

fn node() -> Node {
    let builder = Node::builder(Config::new(Secret::new(KEY)));
    builder.bind([127, 0, 0, 1].into()).build().unwrap()
}

fn fetch_policy(trainer: &Node, output: &Path) -> Child {
    let mut command = fetch(&trainer.peer().to_string(), output);
    command.args(["--name", "policy"]).spawn().unwrap()
}

#[track_caller]
fn assert_policy(path: &Path) {
    let bytes = fs::read(path).unwrap();
    let model = SafeTensors::deserialize(&bytes).unwrap();
    let weight = model.tensor("w").unwrap();
    assert_eq!(
        (weight.shape(), weight.data()),
        (&[2, 2][..], &[1, 2, 3, 4][..])
    );
    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["step"], "700");
}

#[test]
fn a_published_version_is_waited_for() {
    let (trainer, folder) = (node(), tempfile::tempdir().unwrap());
    let fetcher = fetch_policy(&trainer, folder.path());
    trainer.accept().wait().unwrap();
    let weight = trainer.tensor_from(&[1u8, 2, 3, 4], [2, 2]).unwrap();
    let policy = Publication::new().tensor("w", weight);
    trainer
        .publish("policy", policy.metadata("step", "700"))
        .unwrap();
    assert_ends(fetcher, 0, "version 1");
    assert_policy(&folder.path().join("model.safetensors"));
}

#[test]
fn the_shards_of_several_ranks_arrive_as_whole_tensors() {
    let (nodes, output) = ([node(), node()], tempfile::NamedTempFile::new().unwrap());
    let fetcher = fetch_policy(&nodes[0], output.path());
    let publish = |rank: usize| {
        let (node, leader) = (&nodes[rank], nodes[0].peer());
        let mut publisher = WeightPublisher::of_rank(node, "policy", leader, rank, 2).unwrap();
        let column = node
            .tensor_from(&[1 + rank as u8, 3 + rank as u8], [2, 1])
            .unwrap();
        let shard = Shard::new("w", &column).of_whole([2, 2], [0, rank]);
        (publisher.publish(&WeightSet::new().shard(shard).metadata("step", "700"))).unwrap();
        publisher
    };
    let _publishers = std::thread::scope(|scope| {
        let other = scope.spawn(|| publish(1));
        [publish(0), other.join().unwrap()]
    });
    assert_ends(fetcher, 0, "version 1");
    assert_policy(output.path());
}
