//! What a node tells whoever looks at its job. [`status`](crate::status) makes a report of it.

mod witness;

use std::time::{Duration, Instant, SystemTime};

use cm_endpoint::Link;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub(crate) use self::witness::{Describe, Witness, host_name};
use crate::Peer;

/// What an inquiry asks a node.
#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// The answer has a [`Roster`] for each communicator that is shown, oldest first.
    Rosters,
    /// The answer has an `Option` of an [`Account`] for each of these communicators.
    Accounts(Vec<u64>),
}

/// A communicator, as one member knows it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Roster {
    pub id: u64,
    pub name: String,
    pub job: String,
    pub members: Vec<Member>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub peer: Peer,
    pub job_rank: Option<usize>,
    pub has_left: bool,
}

/// Where a rank is. It is short enough to be gossiped.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub host: String,
    #[serde(with = "postcard::fixint::le")]
    pub process: u32,
    pub links: SmallVec<[Link; 3]>,
    /// The number of the latest call, which is 0 before the first.
    pub sequence: u64,
    pub call: Option<String>,
    pub is_in_call: bool,
    pub awaited: Option<usize>,
    /// Since that call began, or since it ended.
    pub elapsed: Option<Duration>,
    /// Those of the latest calls that have ended, in microseconds and oldest first.
    pub durations: Vec<u32>,
}

/// All that a rank says of itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Account {
    pub snapshot: Snapshot,
    pub failure: Option<String>,
    pub calls: Vec<CallRecord>,
}

/// One of a rank's latest calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallRecord {
    /// Its number in the group, from 1.
    pub sequence: u64,
    /// Its name and arguments.
    pub call: String,
    /// By the clock of the rank's host.
    pub began: SystemTime,
    /// How long it took, or has taken so far.
    pub duration: Duration,
    /// Whether it has ended, well or not.
    pub has_ended: bool,
}

/// What has been found out about a rank.
pub(crate) enum Finding {
    /// With the time at which it came.
    Answer(Box<Account>, Instant),
    /// With its process, if that is on this host.
    Silence(Option<u32>),
    Gone,
    Left,
}

impl Finding {
    pub fn of_snapshot(snapshot: Snapshot, at: Instant) -> Self {
        let account = Account {
            snapshot,
            failure: None,
            calls: Vec::new(),
        };
        Self::Answer(account.into(), at)
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        match self {
            Self::Answer(account, _) => Some(&account.snapshot),
            _ => None,
        }
    }
}
