//! The programs that the ranks run.

mod act;
mod blunders;
mod collectives;
mod groups;
mod keyed;
mod one_sided;
mod stream;
mod transport;

use fastrand::Rng;

use crate::rank::Rank;

pub enum Work {
    Transport(transport::Script),
    Groups(groups::Script),
}

impl Work {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        match random.u8(..5) {
            ..3 => Self::Transport(transport::Script::new(random, size)),
            _ => Self::Groups(groups::Script::new(random, size)),
        }
    }

    pub fn run(&self, rank: &Rank) {
        match self {
            Self::Transport(script) => script.run(rank),
            Self::Groups(script) => script.run(rank),
        }
    }
}

/// A length in bytes, from each range that travels its own way.
fn any_len(random: &mut Rng) -> usize {
    match random.u8(..32) {
        0 => 0,
        1..8 => random.usize(1..300),
        8..12 => random.usize(300..15_000),
        12..16 => random.usize(15_000..18_000),
        16..20 => random.usize(18_000..68_000),
        20..27 => random.usize(64 << 10..100_000),
        27..31 => random.usize(256 << 10..300_000),
        _ => random.usize(1 << 20..1_200_000),
    }
}
