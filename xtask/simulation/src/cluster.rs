//! The hosts and links of a job, and the processes on them.

use std::time::Duration;

use fastrand::Rng;
use mr_registry::{HugePages, Registry};
use tensor_transport::{Config, Link, LinkChoice, Node, NodeBuilder, Pool, RdmaConfig, Secret};

use crate::job::TIMEOUT;
use crate::os::{self, Card, ProcessId};
use crate::run::pick;

#[derive(Debug)]
pub struct Cluster {
    /// Of each rank.
    pub hosts: Vec<usize>,
    pub link: LinkChoice,
    pub rails: usize,
}

impl Cluster {
    pub fn new(random: &mut Rng, size: usize, most_hosts: usize) -> Self {
        use Link::*;
        let only = pick(
            random,
            [Some(Shm), Some(Tcp), Some(Rdma), Some(Rdma), None, None],
        );
        let host_of = |rank| match only {
            Some(Shm) => 0,
            _ if rank < 2 => rank,
            _ => random.usize(..most_hosts),
        };
        Self {
            hosts: (0..size).map(host_of).collect(),
            link: only.map_or(LinkChoice::Auto, LinkChoice::from),
            rails: match only {
                None => pick(random, [0, 1, 1, 2]),
                Some(Rdma) => pick(random, [1, 2]),
                Some(_) => 0,
            },
        }
    }
}

/// What a process has of the cluster.
pub struct Seat {
    pub host: usize,
    link: LinkChoice,
    nics: Vec<String>,
}

impl Seat {
    pub fn node(&self, peer_timeout: Duration) -> NodeBuilder {
        let config = Config::new(Secret::new("a simulation"))
            .link(self.link)
            .peer_timeout(peer_timeout)
            .rdma(RdmaConfig::default().nics(&self.nics));
        let pool = Pool::builder()
            .registry(Registry::new())
            .huge_pages(HugePages::Off);
        Node::builder(config)
            .pool(pool.first_slab_size(32 << 10).build())
            .bind(os::address_of(self.host).into())
            .timeout(TIMEOUT)
    }
}

/// One process of a rank, seen from outside.
#[derive(Clone)]
pub struct Life {
    pub name: String,
    pub process: ProcessId,
    pub cards: Vec<Card>,
}

impl Life {
    pub fn start(
        cluster: &Cluster,
        name: String,
        rank: usize,
        main: impl FnOnce(Seat) + Send + 'static,
    ) -> Self {
        let (host, link) = (cluster.hosts[rank], cluster.link);
        let cards = Vec::from_iter((0..cluster.rails).map(|rail| os::add_card(host, rail)));
        let nics = Vec::from_iter(cards.iter().map(Card::name));
        let process = os::spawn(name.clone(), host, move || main(Seat { host, link, nics }));
        Self {
            name,
            process,
            cards,
        }
    }

    pub fn kill(&self) {
        os::nics(|_| self.cards.iter().for_each(Card::power_off));
        self.process.kill();
    }

    pub fn end_shortage(&self) {
        self.process.run_short(0);
        self.cards.iter().for_each(Card::end_shortage);
    }

    pub fn leftovers(&self) -> Vec<String> {
        let of_process = self.process.leftovers().into_iter().map(String::from);
        (of_process.chain(self.cards.iter().filter_map(Card::leftovers))).collect()
    }
}
