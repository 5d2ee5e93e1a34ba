//! Fits y = 3x + 1 on three ranks, each of which sees a third of the points.
//!
//! The ranks are threads here, so that one command runs it. Processes work the same way.

use std::error::Error;
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use gradient_sync::tensor_transport::{Config, Node, Secret};
use gradient_sync::{Group, ParameterServer, Sgd};

const RANKS: usize = 3;
const POINTS: usize = 30;

fn main() -> Result<(), Box<dyn Error>> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let ranks: [_; RANKS] = std::array::from_fn(|rank| thread::spawn(move || fit(rank, port)));
    for rank in ranks {
        rank.join().map_err(|_| "a rank panicked")??;
    }
    Ok(())
}

fn fit(rank: usize, port: u16) -> gradient_sync::Result<()> {
    let config = Config::new(Secret::new("use a secret of your own"));
    let group = Group::builder(rank, RANKS)
        .node(Node::builder(config).bind(Ipv4Addr::LOCALHOST.into()))
        .master("127.0.0.1", port)
        .join()?;
    let mut server = ParameterServer::builder(&group)
        .parameter("line", &[0.0, 0.0])
        .optimizer(Sgd::new(0.02).momentum(0.9))
        .build()?;
    for _ in 0..300 {
        let (weights, mut gradients) = server.split()?;
        let (line, gradient) = (weights.get("line")?, gradients.get_mut("line")?);
        for point in (rank..POINTS).step_by(RANKS) {
            let x = point as f32 / POINTS as f32;
            let error = line[0] * x + line[1] - (3.0 * x + 1.0);
            gradient[0] += error * x;
            gradient[1] += error;
        }
        server.step()?;
    }
    let line = server.weights()?.get("line")?;
    println!("rank {rank}: y = {:.3}x + {:.3}", line[0], line[1]);
    assert!((line[0] - 3.0).abs() < 1e-3 && (line[1] - 1.0).abs() < 1e-3);
    Ok(())
}

#[test]
fn every_rank_finds_the_line() {
    main().unwrap();
}
