//! Rounds of transfers between pairs of ranks, several at a time on each node.

use std::sync::Mutex;
use std::thread;

use fastrand::Rng;
use tensor_transport::{Health, Node, Peer};

use super::act::{Act, Kind, Side};
use super::{keyed, one_sided};
use crate::job::{CALM_ROUND, TIMEOUT};
use crate::rank::Rank;
use crate::verdict;

const FIRST_PORT: u16 = 29700;
/// Each rank leaves as soon as it has done its part of this one, and the others must not mind.
const LAST_ROUND: usize = CALM_ROUND + 1;

pub struct Script {
    rounds: Vec<Vec<Act>>,
    /// The lives of each rank. One that restarts listens where it did.
    lives: Mutex<Vec<Vec<Peer>>>,
}

impl Script {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        let round = |round| {
            let mut acts: Vec<Act> = Vec::new();
            for index in 0..random.usize(2..size + 3) {
                let act = Act::new(random, 100 * round + index, size, round < CALM_ROUND);
                // Arrivals share one queue.
                let is_rival = |it: &Act| it.kind == Kind::Pair && it.ranks[0] == act.ranks[0];
                let needs_owner_to_stay =
                    matches!(act.kind, Kind::Publish | Kind::Grant) && round == LAST_ROUND;
                if !(act.kind == Kind::Pair && acts.iter().any(is_rival) || needs_owner_to_stay) {
                    acts.push(act);
                }
            }
            acts
        };
        Self {
            rounds: (0..=LAST_ROUND).map(round).collect(),
            lives: Mutex::new(vec![Vec::new(); size]),
        }
    }

    pub fn run(&self, rank: &Rank) {
        let builder = rank
            .node()
            .listen(rank.address(FIRST_PORT + rank.number as u16));
        let build = |_| rank.judge(builder.clone().build(), false);
        let node = (0..).find_map(build).expect("a shortage ends");
        drop(builder);
        self.lives.lock().unwrap()[rank.number].push(node.peer());

        rank.each_round(|round| self.play(round, rank, &node));
        for act in self.rounds.iter().flatten() {
            node.unpublish(&act.name());
            act.audit();
        }
        self.try_stale_handles(rank, &node);
        rank.audit(std::slice::from_ref(&node));
        self.play(LAST_ROUND, rank, &node);
    }

    fn try_stale_handles(&self, rank: &Rank, node: &Node) {
        let lives = self.lives.lock().unwrap().clone();
        let dead = Vec::from_iter(lives.iter().flat_map(|all| &all[..all.len() - 1]));
        let descriptors = self
            .rounds
            .iter()
            .flatten()
            .filter_map(|act| act.descriptor.get());
        for descriptor in descriptors.filter(|it| dead.contains(&&it.owner())) {
            if rank
                .timed("a stale fetch", TIMEOUT, || node.fetch(descriptor).wait())
                .is_ok()
            {
                verdict::fail("a descriptor outlived its process");
            }
        }
        for &peer in dead {
            match node.check(peer, TIMEOUT).wait() {
                Ok(Health::Restarted) => verdict::count("stale handles refused"),
                other => verdict::fail(format_args!("a peer that restarted seems {other:?}")),
            }
        }
    }

    fn play(&self, round: usize, rank: &Rank, node: &Node) {
        let lives = self.lives.lock().unwrap().clone();
        let all = self.rounds[round]
            .iter()
            .flat_map(|act| [(act, 0), (act, 1)]);
        let mut own = all.filter(|&(act, end)| act.ranks[end] == rank.number);
        let play = |(act, end): (&Act, usize)| {
            let peer = *lives[act.ranks[1 - end]].last().expect("they have met");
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
                (Kind::Grant, 0) => one_sided::grant_and_revoke,
                (Kind::Grant, _) => one_sided::write_until_revoked,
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
