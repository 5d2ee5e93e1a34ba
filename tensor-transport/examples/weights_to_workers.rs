//! A trainer publishes new weights, and a worker follows along at its own pace.
//!
//! Threads stand in for processes. A worker needs only the trainer's address and the key.

use std::net::{Ipv4Addr, SocketAddr};

use tensor_transport::{Config, ErrorKind, Node, Publication, Result, Secret};

const STEPS: u64 = 5;

fn main() -> Result<()> {
    let config = Config::new(Secret::new("use a secret of your own"));
    let trainer = Node::builder(config.clone())
        .bind(Ipv4Addr::LOCALHOST.into())
        .build()?;
    let address = trainer.peer().address().expect("the trainer listens");
    let worker = std::thread::spawn(move || follow(config, address));

    for step in 1..=STEPS {
        let mut weights = trainer.zeros::<f32>([512, 512])?;
        weights.as_mut_slice()?.fill(step as f32);
        trainer.publish("policy", Publication::new().tensor("w", weights))?;
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    worker.join().expect("the worker does not panic")
}

fn follow(config: Config, address: SocketAddr) -> Result<()> {
    let node = Node::builder(config).no_listener().build()?;
    let trainer = node.connect(address).wait()?;
    let mut version = node.latest(trainer, "policy").wait()?;
    loop {
        match version.fetch("w").wait() {
            Ok(w) => println!(
                "version {}: w[0] = {}",
                version.number(),
                w.as_slice::<f32>()?[0]
            ),
            Err(failure) if matches!(failure.kind(), ErrorKind::Superseded { .. }) => {}
            Err(failure) => return Err(failure.into()),
        }
        if version.number() == STEPS {
            return Ok(());
        }
        version = version.next().wait()?;
    }
}
