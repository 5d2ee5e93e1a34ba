//! What can go wrong in a join.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::printable;

/// Why the ranks did not come together. Rank 0 tells every rank that has reached it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum JoinError {
    #[error(
        "{} did not arrive in time{}{}; if that is only slowness, raise TENSORVERBS_TIMEOUT",
        tensor_transport::communicator::describe_ranks(.ranks),
        .refusal.as_ref().map(|why| format!(", and a caller was refused ({})", printable(why))).unwrap_or_default(),
        if *.loopback_only { LOOPBACK_ONLY } else { "" }
    )]
    #[non_exhaustive]
    Missing {
        ranks: Vec<usize>,
        refusal: Option<String>,
        loopback_only: bool,
    },

    #[error(
        "two processes claim rank {rank}; give each its own RANK, and each job its own MASTER_PORT \
         or TENSORVERBS_JOB"
    )]
    #[non_exhaustive]
    Duplicate { rank: usize },

    #[error(
        "rank {rank} has a world size of {size}, but rank 0 has {expected}; give every process the \
         same WORLD_SIZE"
    )]
    #[non_exhaustive]
    WorldSize {
        rank: usize,
        size: usize,
        expected: usize,
    },

    #[error(
        "rank {rank} was told to use a loopback address, which rank {other} cannot reach from its \
         host; give it a MASTER_ADDR or a TENSORVERBS_BIND that other hosts reach"
    )]
    #[non_exhaustive]
    Loopback { rank: usize, other: usize },

    #[error(
        "rank 0 did not answer at {} within {timeout:?} ({}); check MASTER_ADDR and \
         MASTER_PORT, or raise TENSORVERBS_TIMEOUT",
        printable(.address),
        printable(.cause)
    )]
    #[non_exhaustive]
    NoAnswer {
        address: String,
        timeout: Duration,
        cause: String,
    },

    #[error(
        "rank 0 cannot post its address ({}); mend that, or set MASTER_ADDR and MASTER_PORT",
        printable(.cause)
    )]
    #[non_exhaustive]
    Store { cause: String },

    #[error("rank 0 gave up or died before every rank had arrived ({})", printable(.cause))]
    #[non_exhaustive]
    Abandoned { cause: String },

    #[error(
        "rank {rank} gave its address as {address}, but {}; set TENSORVERBS_INTERFACE to a network \
         that all hosts share, TENSORVERBS_PORTS to ports that no firewall blocks, or behind NAT, \
         TENSORVERBS_ADVERTISE to an address that leads to that rank alone",
        printable(.cause)
    )]
    #[non_exhaustive]
    Unreachable {
        rank: usize,
        address: SocketAddr,
        cause: String,
    },

    #[error(
        "one launcher says {} and another {}, and nothing shows which of them started this \
         process; unset the variables that are left over",
        printable(.one),
        printable(.other)
    )]
    #[non_exhaustive]
    Launchers { one: String, other: String },

    #[error(
        "this process is in a Slurm allocation of {tasks} tasks, but is not one of them; start it \
         with srun, or set RANK=0 and WORLD_SIZE=1 to run it alone"
    )]
    #[non_exhaustive]
    NotATask { tasks: usize },
}

const LOOPBACK_ONLY: &str = "; rank 0 listened only on loopback, so if the job spans hosts, give \
    it a MASTER_ADDR or a TENSORVERBS_BIND that the others reach";
