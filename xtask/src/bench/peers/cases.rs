//! What is compared with whom, and the targets.

use std::fmt;

use super::contenders::Contender::{self, *};

const SIZES: &[usize] = &[4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20];
/// ResNet-50's parameters.
const MODEL: &[usize] = &[25_557_032 * size_of::<f32>()];

/// The least ratio at any one size.
pub const FLOOR: f64 = 0.9;

pub struct Case {
    pub operation: &'static str,
    pub link: &'static str,
    pub memory: &'static str,
    pub ranks: usize,
    pub peers: &'static [Contender],
    /// The least geometric mean of the ratios.
    pub target: f64,
}

pub const CASES: &[Case] = &[
    case("allreduce", "shm", "pool", 2, &[OpenMpi, Ucx], 2.0),
    case("allreduce", "shm", "heap", 2, &[OpenMpi, Ucx], 1.3),
    case("allreduce", "shm", "pool", 4, &[OpenMpi, Ucx], 2.0),
    case("allreduce", "tcp", "heap", 2, &[OpenMpi, Gloo], 1.3),
    case("transfer", "shm", "pool", 2, &[OpenMpi, Ucx, Nixl], 1.8),
    case("transfer", "shm", "heap", 2, &[OpenMpi, Ucx, Nixl], 1.0),
    case(
        "transfer",
        "tcp",
        "heap",
        2,
        &[OpenMpi, Gloo, Mooncake],
        1.1,
    ),
    case("adamw-step", "shm", "pool", 2, &[Gloo], 4.0),
];

const fn case(
    operation: &'static str,
    link: &'static str,
    memory: &'static str,
    ranks: usize,
    peers: &'static [Contender],
    target: f64,
) -> Case {
    Case {
        operation,
        link,
        memory,
        ranks,
        peers,
        target,
    }
}

impl Case {
    fn is_step(&self) -> bool {
        self.operation == "adamw-step"
    }

    pub fn sizes(&self) -> &'static [usize] {
        if self.is_step() { MODEL } else { SIZES }
    }

    /// What is measured too, and has no part in the verdict.
    pub fn yardsticks(&self) -> &'static [Contender] {
        match (self.memory, self.ranks) {
            ("pool", 2) if !self.is_step() => &[OpenMpiOnHugePages, UcxOnHugePages, BareLoop],
            ("pool", 4) => &[OpenMpiOnHugePages],
            _ => &[],
        }
    }

    pub fn setting(&self) -> String {
        format!("{}, {}, {} ranks", self.link, self.memory, self.ranks)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.operation, self.setting())
    }
}
