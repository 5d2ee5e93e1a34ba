//! A network that loses packets, and a host that vanishes. Each host has one rank.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tensorverbs::tensor_transport::{ConnectionError, ErrorKind};
use tensorverbs::{Config, Error, Group, Link, LinkChoice, Node, Result, Secret};

use crate::traffic::{Round, Training};

const PATIENCE: Duration = Duration::from_secs(120);
const INTERFACES: [&str; 3] = ["eth0", "eth1", "eth2"];

fn rank() -> usize {
    let is_guest = Path::new("/run/job/ready.2").exists();
    assert!(is_guest, "run this with `cargo xtask test rails`");
    env::var("HOST").unwrap().parse::<usize>().unwrap() - 1
}

/// Waits for the other host, through the folder that the guests share.
fn meet(name: &str) {
    let file = |rank| format!("/run/job/{name}.{rank}");
    fs::write(file(rank()), "").unwrap();
    let deadline = Instant::now() + PATIENCE;
    while !Path::new(&file(1 - rank())).exists() {
        assert!(Instant::now() < deadline, "the other host has failed");
        thread::sleep(Duration::from_millis(20));
    }
}

fn join(port: u16, link: impl Into<LinkChoice>, peer_timeout: Duration) -> Group {
    let config = Config::new(Secret::new("two hosts")).peer_timeout(peer_timeout);
    let builder = Group::builder(rank(), 2).master("192.0.2.1", port);
    let builder = builder.node(Node::builder(config)).link(link);
    builder.timeout(PATIENCE).join().unwrap()
}

/// This guest loses a share of the packets that it sends, until this is dropped.
struct Loss;

impl Loss {
    fn of(percent: u32) -> Self {
        tc(&format!("qdisc add dev $0 root netem loss {percent}%"));
        Self
    }

    fn packets(&self) -> u64 {
        let report = tc("-s qdisc show dev $0");
        let counts = report.split("(dropped ").skip(1);
        (counts.map(|rest| rest.split(',').next().unwrap().parse::<u64>().unwrap())).sum()
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        tc("qdisc del dev $0 root");
    }
}

/// Runs the command for every interface, whose name takes the place of `$0`.
fn tc(command: &str) -> String {
    rank();
    let script = INTERFACES.map(|name| format!("tc {}\n", command.replace("$0", name)));
    let output = Command::new("sh").args(["-ec", &script.concat()]).output();
    let output = output.unwrap();
    assert!(output.status.success() || thread::panicking(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs two Soft-RoCE guests"]
fn losing_one_packet_in_a_hundred_changes_no_result() {
    meet("lossless");
    let loss = Loss::of(1);
    // The NIC waits for an acknowledgement in proportion to this: here for 67 ms.
    let group = join(29803, Link::Rdma, Duration::from_secs(7));
    let largest = 1 << 20;
    let mut training = Training::new(&group, largest / 16).unwrap();
    for seed in 0.. {
        Round { seed, largest }.everything(&group).unwrap();
        training.step().unwrap();
        let mut lost = [loss.packets()];
        (group.all_reduce(&mut lost, tensorverbs::ReduceOp::Sum)).unwrap();
        if seed > 0 && lost[0] >= 50 {
            println!("{} rounds, {} packets lost", seed + 1, lost[0]);
            break;
        }
    }
    assert!(group.links().eq([(1 - rank(), Link::Rdma)]));
    meet("lossy");
}

#[test]
#[ignore = "needs two Soft-RoCE guests"]
fn a_host_that_vanishes_is_named_on_every_link_and_can_come_back() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(7);
    const ROUND: Round = Round {
        seed: 0,
        largest: 100_000,
    };
    let links = [Link::Rdma.into(), LinkChoice::Auto, Link::Tcp.into()];
    let groups = links.map(|link| join(29804, link, PEER_TIMEOUT));
    let work = |group: &Group| -> Result<()> {
        loop {
            ROUND.collectives(group)?;
        }
    };
    let (outcomes, loss, vanished) = thread::scope(|scope| {
        let workers = groups.each_ref().map(|it| scope.spawn(move || work(it)));
        meet("working");
        // Not even the end of a connection leaves it.
        let loss = (rank() == 1).then(|| Loss::of(100));
        meet("vanished");
        let vanished = Instant::now();
        (workers.map(|it| it.join().unwrap()), loss, vanished)
    });
    let taken = vanished.elapsed();
    assert!(taken < PEER_TIMEOUT * 3 / 2, "{taken:?}");
    for outcome in outcomes {
        let Err(Error::Transport(error)) = outcome else {
            panic!("{outcome:?}");
        };
        assert_eq!(error.rank(), Some(1 - rank()), "{error}");
        let is_typed = matches!(
            error.kind(),
            ErrorKind::Connection(ConnectionError::Silent(_) | ConnectionError::Lost(_))
                | ErrorKind::Poisoned(_)
        );
        assert!(is_typed, "{error}");
    }
    drop(groups);
    meet("given up");
    drop(loss);
    ROUND
        .everything(&join(29804, Link::Rdma, PATIENCE))
        .unwrap();
}
