//! A small tensor's journey to a node that also has connections on which nothing comes.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use tensorverbs::cm_endpoint::{Config, Connection, Endpoint, RdmaConfig, Secret};
use tensorverbs::verbs_core::simulated::{DeviceOptions, Fabric, Pace};
use tensorverbs::{Link, Node};

use crate::{job, median};

const NIC: &str = "simulated0";
const ROUNDS: usize = 15;
const ROUND: Duration = Duration::from_millis(20);
/// Nothing drives the far ends of the idle connections, so they send no heartbeats.
const PEER_TIMEOUT: Duration = Duration::from_secs(600);

pub fn table(counts: &[usize]) -> Result<()> {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors)?;
    let _nic = Fabric::install(Pace::Instant, 0)?.add_device(NIC, DeviceOptions::default())?;

    println!("\nIdle connections: ns for a send of 64 bytes and its receive, on one thread\n");
    println!("| link | idle connections | ns |\n|---|--:|--:|");
    for link in [Link::Shm, Link::Tcp, Link::Rdma] {
        let config = Config::new(Secret::new(job::secret()))
            .link(link)
            .peer_timeout(PEER_TIMEOUT)
            .rdma(RdmaConfig::default().nics([NIC]).rdma_cm(false));
        let builder = Node::builder(config.clone()).bind(Ipv4Addr::LOCALHOST.into());
        let (hub, sender) = (builder.clone().build()?, builder.build()?);
        let address = hub.peer().address().context("it does not listen")?;
        let mut idle = Vec::<Connection>::new();
        for &count in counts {
            idle.truncate(count);
            while idle.len() < count {
                idle.push(Endpoint::new(config.clone())?.dial(address)?.wait()?);
            }
            let rounds = (0..ROUNDS).map(|_| nanoseconds_each(&sender, &hub));
            let time = median(rounds.collect::<Result<_>>()?);
            ensure!(hub.peers().len() == count + 1, "connections were lost");
            println!("| {link} | {count} | {time:.0} |");
        }
    }
    Ok(())
}

fn nanoseconds_each(sender: &Node, hub: &Node) -> Result<f64> {
    let mut tensors = (
        sender.tensor_from(&[7u8; 64], [64])?,
        hub.zeros::<u8>([64])?,
    );
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < ROUND {
        let receiving = hub.recv_into(sender.peer(), "x", tensors.1);
        let sending = sender.send(hub.peer(), "x", tensors.0);
        let received = receiving.wait()?;
        (tensors, count) = ((sending.wait()?, received), count + 1);
    }
    ensure!(tensors.1.as_bytes()? == [7; 64], "the tensor came damaged");
    Ok(start.elapsed().as_secs_f64() * 1e9 / count as f64)
}
