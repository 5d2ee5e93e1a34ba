//! Weights that go from one job to others.

mod relays;
mod resharding;
mod versions;

use tensor_transport::weights::{
    Shard, Targets, Update, WeightPublisher, WeightSet, WeightSubscriber,
};
use tensor_transport::{Node, Result, Tensor};

const NAME: &str = "policy";

fn subscriber(node: &Node, trainer: &Node) -> WeightSubscriber {
    WeightSubscriber::new(node, trainer.peer().address().unwrap(), NAME).unwrap()
}

fn publishers(nodes: &[Node]) -> Vec<WeightPublisher> {
    let publisher =
        |(rank, node)| WeightPublisher::of_rank(node, NAME, nodes[0].peer(), rank, nodes.len());
    nodes
        .iter()
        .enumerate()
        .map(|it| publisher(it).unwrap())
        .collect()
}

/// Runs `work` on all of them at once.
fn together<T: Send, R: Send>(all: &mut [T], work: impl Fn(usize, &mut T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let work = &work;
        let start = |(rank, it)| scope.spawn(move || work(rank, it));
        let threads = Vec::from_iter(all.iter_mut().enumerate().map(start));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn publish(publisher: &mut WeightPublisher, tensor: &Tensor) -> u64 {
    publisher
        .publish(&WeightSet::from_iter([Shard::new("w", tensor)]))
        .unwrap()
}

fn update(subscriber: &mut WeightSubscriber, tensor: &mut Tensor) -> Result<Update> {
    subscriber.update(&mut Targets::new().tensor("w", tensor))
}
