//! The trainer or one reader of `cargo xtask bench relays`. The trainer prints its milliseconds.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tensorverbs::weights::{Shard, Targets};
use tensorverbs::{Node, NodeBuilder, Tensor, WeightPublisher, WeightSubscriber};

const ADDRESS: &str = "192.0.2.1:29700";
/// Together they have 72 MB.
const TENSORS: usize = 30;
const SHAPE: [usize; 2] = [600, 1000];
const PATIENCE: Duration = Duration::from_secs(300);

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["trainer", readers] => train(readers.parse()?),
        ["reader", relays] => read(relays.parse()?),
        ["--bench"] => Ok(()),
        _ => bail!("usage: relays trainer READERS | reader true|false"),
    }
}

fn model(node: &Node) -> Result<Vec<Tensor>> {
    (0..TENSORS)
        .map(|_| Ok(node.zeros::<f32>(SHAPE)?))
        .collect()
}

fn values(index: usize) -> impl Iterator<Item = f32> {
    (index..).map(|at| at as f32).take(SHAPE[0] * SHAPE[1])
}

fn train(readers: usize) -> Result<()> {
    let node = NodeBuilder::from_env()?.listen(ADDRESS.parse()?).build()?;
    let (mut publisher, mut model) = (WeightPublisher::new(&node, "model")?, model(&node)?);
    for (index, tensor) in model.iter_mut().enumerate() {
        let elements = tensor.as_mut_slice::<f32>()?.iter_mut();
        elements
            .zip(values(index))
            .for_each(|(it, value)| *it = value);
    }
    // An empty version shows that the readers have started.
    publisher.publish(&Default::default())?;
    publisher.wait_for_readers(readers, PATIENCE)?;
    let start = Instant::now();
    let shards = model
        .iter()
        .enumerate()
        .map(|(index, it)| Shard::new(index.to_string(), it));
    publisher.publish(&shards.collect())?;
    publisher.wait_for_readers(readers, PATIENCE)?;
    println!("{}", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

fn read(relays: bool) -> Result<()> {
    let node = NodeBuilder::from_env()?.build()?;
    let (mut subscriber, mut model) = (
        WeightSubscriber::new(&node, ADDRESS, "model")?.relay(relays),
        model(&node)?,
    );
    subscriber.update(&mut Targets::new())?;
    let mut targets = Targets::new();
    for (index, tensor) in model.iter_mut().enumerate() {
        targets = targets.tensor(index.to_string(), tensor);
    }
    subscriber.update(&mut targets)?;
    // Checking now would take the cores from readers that are still at work.
    while node
        .peers()
        .iter()
        .any(|it| it.address() == ADDRESS.parse().ok())
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    for (index, tensor) in model.iter().enumerate() {
        ensure!(
            tensor.as_slice::<f32>()?.iter().copied().eq(values(index)),
            "other weights came"
        );
    }
    Ok(())
}
