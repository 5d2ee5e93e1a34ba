//! Rounds of transfers between pairs of ranks, several at a time on each node.

use std::sync::Mutex;
use std::thread;

use fastrand::Rng;
use tensor_transport::{Node, Peer};

use super::act::{Act, Kind, Side};
use super::{keyed, one_sided};
use crate::job::CALM_ROUND;
use crate::rank::Rank;

const FIRST_PORT: u16 = 29700;

pub struct Script {
    rounds: Vec<Vec<Act>>,
    /// The latest life of each rank. One that restarts listens where it did.
    peers: Mutex<Vec<Option<Peer>>>,
}

impl Script {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        let round = |round| {
            let mut acts: Vec<Act> = Vec::new();
            for index in 0..random.usize(2..size + 3) {
                let act = Act::new(random, 100 * round + index, size, round != CALM_ROUND);
                // Arrivals share one queue.
                let is_rival = |it: &Act| it.kind == Kind::Pair && it.ranks[0] == act.ranks[0];
                if act.kind != Kind::Pair || !acts.iter().any(is_rival) {
                    acts.push(act);
                }
            }
            acts
        };
        Self {
            rounds: (0..=CALM_ROUND).map(round).collect(),
            peers: Mutex::new(vec![None; size]),
        }
    }

    pub fn run(&self, rank: &Rank) {
        let builder = rank
            .node()
            .listen(rank.address(FIRST_PORT + rank.number as u16));
        let build = |_| rank.judge(builder.clone().build(), false);
        let node = (0..).find_map(build).expect("a shortage ends");
        drop(builder);
        self.peers.lock().unwrap()[rank.number] = Some(node.peer());

        rank.each_round(|round| self.play(round, rank, &node));
        for act in self.rounds.iter().flatten() {
            node.unpublish(&act.name());
            act.audit();
        }
        rank.audit(std::slice::from_ref(&node));
    }

    fn play(&self, round: usize, rank: &Rank, node: &Node) {
        let peers = self.peers.lock().unwrap().clone();
        let all = self.rounds[round]
            .iter()
            .flat_map(|act| [(act, 0), (act, 1)]);
        let mut own = all.filter(|&(act, end)| act.ranks[end] == rank.number);
        let play = |(act, end): (&Act, usize)| {
            let peer = peers[act.ranks[1 - end]].expect("every rank has met the others");
            let side = Side::new(act, end, rank, node, peer);
            let part = match (act.kind, end) {
                (Kind::Send, 0) => keyed::send,
                (Kind::Send, _) => keyed::receive,
                (Kind::Burst, 0) => keyed::send_burst,
                (Kind::Burst, _) => keyed::receive_burst,
                (Kind::Export, 0) => one_sided::export,
                (Kind::Export, _) => one_sided::fetch,
                (Kind::Batch, 0) => one_sided::export_for_writing,
                (Kind::Batch, _) => one_sided::write_and_read_back,
                (Kind::Pair, 0) => one_sided::take_arrivals,
                (Kind::Pair, _) => one_sided::write_paired,
                (Kind::Publish, 0) => one_sided::publish,
                (Kind::Publish, _) => one_sided::follow_versions,
            };
            tracing::info!(?act, end, "BEGINS");
            side.conclude(part(&side).is_some());
        };
        thread::scope(|scope| {
            let first = own.next();
            for side in own {
                scope.spawn(move || play(side));
            }
            first.map(play);
        });
    }
}
