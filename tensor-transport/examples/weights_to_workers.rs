//! A trainer pushes new weights to inference workers. Each follows at its own pace, never sees a mix
//! of two versions, and cannot hold the trainer up.
//!
//! Threads stand in for processes. A worker needs only the trainer's address and the key.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use tensor_transport::{Config, ErrorKind, Node, NodeBuilder, Publication, Result, Secret};

const WORKERS: usize = 3;
const STEPS: u64 = 5;

fn main() -> Result<()> {
    let config = Config::new(Secret::new("use a secret of your own"));
    run(Node::builder(config).bind(Ipv4Addr::LOCALHOST.into()))
}

pub(crate) fn run(settings: NodeBuilder) -> Result<()> {
    let trainer = settings.clone().build()?;
    let address = trainer.peer().address().expect("the trainer listens");
    let workers: [_; WORKERS] = std::array::from_fn(|number| {
        let settings = settings.clone().no_listener();
        thread::spawn(move || follow(number, &settings.build()?, address))
    });

    for step in 1..=STEPS {
        let mut publication = Publication::new();
        for name in ["layer 1", "layer 2"] {
            let mut weights = trainer.zeros::<f32>([256, 256])?;
            weights.as_mut_slice()?.fill(step as f32);
            publication = publication.tensor(name, weights);
        }
        trainer.publish("policy", publication)?;
        thread::sleep(std::time::Duration::from_millis(10));
    }
    (workers.into_iter()).try_for_each(|worker| worker.join().expect("a worker does not panic"))
}

fn follow(number: usize, node: &Node, address: SocketAddr) -> Result<()> {
    let trainer = node.connect(address).wait()?;
    let mut version = node.latest(trainer, "policy").wait()?;
    loop {
        let step = version.number();
        match version.fetch_all().wait() {
            Ok(layers) => {
                assert_eq!(layers.len(), 2);
                for layer in &layers {
                    assert!(layer.as_slice::<f32>()?.iter().all(|&w| w == step as f32));
                }
                println!("worker {number} serves version {step}");
                if step == STEPS {
                    return Ok(());
                }
            }
            // The trainer was faster, so skip to its newest.
            Err(failure) if matches!(failure.kind(), ErrorKind::Superseded { .. }) => {}
            Err(failure) => return Err(failure.into()),
        }
        version = version.next().wait()?;
    }
}
