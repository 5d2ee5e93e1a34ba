//! What the residents and a visitor do.
//!
//! The residents keep a group and a parameter server on each link, where nothing may ever fail. With
//! each visitor they make a new group and server, and the visitor also connects to their lasting nodes.

use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};
use tensorverbs::tensor_transport::{ConnectionError, ErrorKind};
use tensorverbs::{Error, Group, Link, Node, NodeBuilder, Peer, Pool, Result};

use crate::sample::Sample;
use crate::traffic::{Round, Training, swap};

pub const RESIDENTS: usize = 2;
/// What a resident's answer follows, among the lines of the test harness.
pub const ANSWER: &str = "answer: ";

#[derive(Clone, Copy)]
pub struct Plan {
    pub links: &'static [Link],
    /// The bytes in the largest tensor.
    pub largest: usize,
    /// The residents together use about one part in this many of a core.
    pub pace: u32,
}

/// The seed of one visitor's life.
#[derive(Clone, Copy)]
pub struct Life(pub u64);

impl Life {
    /// The others leave in good order.
    pub fn is_killed(self) -> bool {
        !self.0.is_multiple_of(5)
    }

    fn link_index(self, plan: Plan) -> usize {
        self.0 as usize % plan.links.len()
    }

    /// Most have small tensors only, so that there are many operations for the time spent.
    fn round(self, plan: Plan, number: u64) -> Round {
        Round {
            seed: self.0 << 20 | number,
            largest: plan.largest >> (4 * number.min(2)),
        }
    }
}

fn join(size: usize, link: Link, pool: Pool) -> Result<Group> {
    let variable = |name| env::var(name).unwrap();
    let port = variable("MASTER_PORT").parse().unwrap();
    let builder = Group::builder(variable("RANK").parse().unwrap(), size);
    let node = NodeBuilder::from_env()?.link(link).pool(pool);
    builder
        .master(variable("MASTER_ADDR"), port)
        .node(node)
        .join()
}

/// One rank's part in a visitor's life.
struct Visit {
    training: Training,
    group: Group,
    /// A resident's lasting node, or one that the visitor makes to reach those.
    node: Node,
    peers: Vec<Peer>,
}

impl Visit {
    fn begin(plan: Plan, life: Life, node: &Node) -> Result<Self> {
        let group = join(
            RESIDENTS + 1,
            plan.links[life.link_index(plan)],
            Pool::new(),
        )?;
        let others = match group.rank() {
            RESIDENTS => 0..RESIDENTS,
            _ => RESIDENTS..RESIDENTS + 1,
        };
        let own = serde_json::to_vec(&node.peer()).unwrap();
        let introduce = |rank| {
            let bytes = swap(group.transport(), group.peer(rank)?, &own)?;
            Ok(serde_json::from_slice(&bytes).unwrap())
        };
        Ok(Self {
            peers: others.map(introduce).collect::<Result<_>>()?,
            training: Training::new(&group, plan.largest / 32)?,
            node: node.clone(),
            group,
        })
    }

    fn round(&mut self, round: Round) -> Result<()> {
        round.collectives(&self.group)?;
        self.training.step()?;
        (self.peers.iter()).try_for_each(|&peer| round.with_peer(&self.node, peer))
    }
}

/// Any error is the soak's failure, so a resident that gives up on a living visitor is found here.
pub fn visit(plan: Plan, life: Life) -> ! {
    let builder = NodeBuilder::from_env().unwrap();
    let node = builder
        .bind(env::var("MASTER_ADDR").unwrap().parse().unwrap())
        .link(plan.links[life.link_index(plan)])
        .build()
        .unwrap();
    let mut visit = Visit::begin(plan, life, &node).unwrap();
    let mut random = Rng::with_seed(life.0);
    let rounds = random.u64(1..=if plan.links == [Link::Rdma] { 2 } else { 12 });
    for number in 0.. {
        let start = Instant::now();
        visit.round(life.round(plan, number)).unwrap();
        if number + 1 == rounds && life.is_killed() {
            let delay = start.elapsed().mul_f64(random.f64());
            thread::spawn(move || {
                thread::sleep(delay);
                kill_process(getpid(), Signal::KILL).unwrap();
            });
        } else if number + 1 == rounds {
            break;
        }
    }
    drop((visit, node));
    process::exit(0);
}

struct Lasting {
    training: Training,
    group: Group,
}

impl Lasting {
    /// Returns the number of rounds.
    fn host(&mut self, plan: Plan, life: Life) -> u64 {
        let node = self.group.transport();
        let other = self.group.peer(1 - self.group.rank()).unwrap();
        let mut visit = Visit::begin(plan, life, node);
        for number in 0.. {
            let round = life.round(plan, number);
            // A visit that has failed is dropped here, which ends the other resident's wait for it.
            visit = visit.and_then(|mut visit| visit.round(round).map(|()| visit));
            if let Err(error) = &visit {
                assert!(follows_from_a_departure(error), "life {}: {error}", life.0);
            }
            let others_goes_on = swap(node, other, &[visit.is_ok().into()]).unwrap() == [1];
            round.everything(&self.group).unwrap();
            self.training.step().unwrap();
            if visit.is_err() || !others_goes_on {
                return number + 1;
            }
        }
        unreachable!()
    }
}

fn follows_from_a_departure(error: &Error) -> bool {
    use ConnectionError::{Closed, Lost, Unreachable};

    let Error::Transport(error) = error else {
        return false;
    };
    match error.kind() {
        ErrorKind::Connection(cause) => matches!(cause, Closed | Lost(_) | Unreachable { .. }),
        ErrorKind::Poisoned(cause) => !cause.contains("timed out"),
        other => matches!(other, ErrorKind::Left | ErrorKind::LeaseEnded),
    }
}

/// Takes orders from the standard input: `sample`, or the seed of a visitor's life.
pub fn reside(plan: Plan) -> ! {
    let mut lasting = Vec::from_iter(plan.links.iter().map(|&link| {
        // One slab holds the most that is ever in use, so a second one means a leak.
        let pool = Pool::builder().first_slab_size(24 * plan.largest).build();
        let group = join(RESIDENTS, link, pool).unwrap();
        let training = Training::new(&group, plan.largest / 32).unwrap();
        Lasting { training, group }
    }));
    for order in io::stdin().lines() {
        let numbers = match order.unwrap().parse().map(Life) {
            Ok(life) => {
                let rounds = lasting[life.link_index(plan)].host(plan, life);
                let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
                vec![rounds, cpu.as_micros() as u64]
            }
            Err(_) => {
                let nodes = Vec::from_iter(lasting.iter().map(|it| it.group.transport()));
                nodes.iter().for_each(|node| node.unpublish("model"));
                Sample::take(&nodes).0
            }
        };
        let words = Vec::from_iter(numbers.iter().map(u64::to_string));
        println!("{ANSWER}{}", words.join(" "));
    }
    drop(lasting);
    process::exit(0);
}
