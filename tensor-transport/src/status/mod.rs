//! What every rank of a group is doing, and who holds the others up.
//!
//! A [`Status`] comes from a group, from [`Node::status`](crate::Node::status), with the error of a
//! call that has timed out, or for any process that has the key, from [`of_host`].

mod assess;
mod json;
mod straggler;
mod survey;
mod text;
mod trace;

use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use self::assess::assess;
pub(crate) use self::survey::of_rosters;
pub use self::survey::{Survey, of_host};
pub use self::trace::trace;
use crate::Link;
pub use crate::inspection::CallRecord;

/// How long a rank has to answer by default, before it counts as frozen.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// A report on one group. It prints as a table of the ranks, and then who is late, frozen or dead.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// What the communicator is: "group", or a part of a parameter server.
    pub name: String,
    /// It differs between the groups of one job.
    pub id: u64,
    /// The job id, which may be empty.
    pub job: String,
    /// Why the group has failed, if a rank knows that it has.
    pub failure: Option<String>,
    /// In the order of their numbers.
    pub ranks: Vec<Rank>,
    /// How many of the latest calls were compared to find each rank's [`delay`](Rank::delay).
    pub compared_calls: usize,
    /// The rank that the others usually wait for, if one stands out.
    pub straggler: Option<usize>,
}

/// One rank in a [`Status`]. Little is known of one that has not answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rank {
    /// Its number in the group.
    pub rank: usize,
    /// Its number in the job's first group.
    pub job_rank: Option<usize>,
    /// The name of its host.
    pub host: Option<String>,
    /// Where it listens.
    pub address: Option<SocketAddr>,
    /// The id of its process.
    pub process: Option<u32>,
    /// The links by which it is connected to other ranks.
    pub links: Vec<Link>,
    /// What it is doing.
    pub state: State,
    /// The number of the call that it is in, or else of its last one. The first is 1.
    pub sequence: Option<u64>,
    /// That call's name and arguments.
    pub call: Option<String>,
    /// How long it has been in that call, or else how long ago the call ended.
    pub elapsed: Option<Duration>,
    /// The rank that it waits for directly, which may itself be waiting.
    pub waits_for: Option<usize>,
    /// To how many of the compared calls it came last.
    pub came_last: usize,
    /// How long the others waited for it in those, on average over the ranks and in all.
    pub delay: Duration,
    /// Its latest calls, oldest first. The report that comes with a timeout has none.
    pub calls: Vec<CallRecord>,
}

/// What a [`Rank`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It is in a call, and waits for another rank.
    Waiting,
    /// It is in a call, and is busy with its own part of it.
    Working,
    /// It is in no call, and no rank waits for it.
    Outside,
    /// It has yet to make a call that another rank is in.
    Late,
    /// It knows that the group has failed.
    Failed,
    /// It does not answer: it is stopped, in a debugger or cut off.
    Frozen,
    /// Its process has gone.
    Dead,
    /// It has left the group.
    Left,
}

impl Status {
    /// The ranks in this state.
    pub fn ranks_in(&self, state: State) -> Vec<usize> {
        let alike = self.ranks.iter().filter(|it| it.state == state);
        alike.map(|it| it.rank).collect()
    }
}
