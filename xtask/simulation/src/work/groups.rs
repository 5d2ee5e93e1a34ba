//! Rounds in which the ranks join a new group on one port, make calls until one fails, and leave.

use std::cell::Cell;
use std::time::Duration;

use fastrand::Rng;
use gradient_sync::Group;

use super::blunders::Blunder;
use super::collectives::{Call, Member};
use crate::job::CALM_ROUND;
use crate::os;
use crate::rank::Rank;

const MASTER_PORT: u16 = 29500;
/// Only a join may take so long. Whatever befalls a group, its ranks must hear of it sooner.
pub const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug)]
struct Round {
    calls: Vec<Call>,
    blunder: Option<(usize, Blunder)>,
    /// Whether the group's node outlives the round, so that what it still holds can be seen.
    keeps_node: bool,
}

pub struct Script(Vec<Round>);

impl Script {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        let round = |round| {
            let blunder = random.choice(Blunder::ALL);
            let blunder = blunder.filter(|_| round != CALM_ROUND && random.u8(..3) == 0);
            Round {
                blunder: blunder.map(|blunder| (random.usize(..size), blunder)),
                calls: (0..random.usize(1..5)).map(|_| Call::new(random)).collect(),
                keeps_node: round == CALM_ROUND || random.bool(),
            }
        };
        Self((0..=CALM_ROUND).map(round).collect())
    }

    pub fn run(&self, rank: &Rank) {
        let mut nodes = Vec::new();
        let mut failed = None;
        rank.each_round(|round| {
            failed = None;
            let round = &self.0[round];
            let master = os::address_of(rank.job.cluster.hosts[0]).to_string();
            let builder = Group::builder(rank.number, rank.job.ranks().len()).node(rank.node());
            let builder = builder
                .master(master, MASTER_PORT)
                .host(rank.address(0).to_string());
            let joined = rank.timed("a join", 3 * TIMEOUT, || builder.timeout(TIMEOUT).join());
            if let Some(group) = rank.judge(joined, round.blunder.is_some()) {
                nodes.extend(round.keeps_node.then(|| group.transport().clone()));
                failed = round.play(rank, group);
            }
        });
        rank.audit(&nodes);
    }
}

impl Round {
    /// Returns the group if a call has failed. The others must learn of that though this rank stays.
    fn play(&self, rank: &Rank, group: Group) -> Option<Group> {
        let member = Member {
            rank,
            group: &group,
            may_fail: self.blunder.is_some(),
            has_failed: Cell::new(false),
        };
        self.make_calls(&member);
        member.has_failed.get().then_some(group)
    }

    fn make_calls(&self, member: &Member<'_>) -> Option<()> {
        self.calls.iter().try_for_each(|call| member.make(call))?;
        let (culprit, blunder) = self.blunder?;
        blunder.play(member, culprit)
    }
}
