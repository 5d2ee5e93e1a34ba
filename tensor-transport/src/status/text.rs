//! A report for people: a table of the ranks, and then what it comes to.

use std::fmt;

use super::{Rank, State, Status};
use crate::communicator::describe_ranks;

const HEADINGS: [&str; 9] = [
    "rank",
    "host",
    "pid",
    "link",
    "state",
    "for",
    "came last",
    "seq",
    "call",
];

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Waiting => "waiting",
            Self::Working => "working",
            Self::Outside => "outside",
            Self::Late => "late",
            Self::Failed => "failed",
            Self::Frozen => "frozen",
            Self::Dead => "dead",
            Self::Left => "left",
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.title())?;
        if !self.job.is_empty() {
            write!(f, " of job {:?}", self.job)?;
        }
        let rows = self.ranks.iter().map(|rank| self.row(rank));
        let rows = Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(rows));
        let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
            let lengths = rows.iter().map(|row| row[column].chars().count());
            lengths.max().unwrap_or(0)
        });
        for row in rows {
            let cells = (row.iter().zip(widths)).map(|(cell, width)| format!("  {cell:width$}"));
            write!(f, "\n{}", String::from_iter(cells).trim_end())?;
        }
        (self.conclusions().iter()).try_for_each(|line| write!(f, "\n{line}"))
    }
}

impl Status {
    /// The start of the id is enough to tell a job's groups apart.
    pub(super) fn title(&self) -> String {
        format!("{} {:.8}", self.name, format!("{:x}", self.id))
    }

    fn row(&self, rank: &Rank) -> [String; HEADINGS.len()] {
        let is_in_call = matches!(rank.state, State::Waiting | State::Working);
        let links = Vec::from_iter(rank.links.iter().map(ToString::to_string)).join("+");
        let cells = [
            Some(match rank.job_rank.filter(|&it| it != rank.rank) {
                Some(job_rank) => format!("{} (job {job_rank})", rank.rank),
                None => rank.rank.to_string(),
            }),
            (rank.host.clone()).or_else(|| Some(rank.address?.ip().to_string())),
            rank.process.map(|it| it.to_string()),
            Some(links).filter(|it| !it.is_empty()),
            Some(rank.state.to_string()),
            rank.elapsed.map(|it| format!("{it:.1?}")),
            (self.compared_calls > 0).then(|| rank.came_last.to_string()),
            rank.sequence.map(|it| it.to_string()),
            (rank.call.as_ref())
                .map(|it| format!("{}{it}", if is_in_call { "" } else { "after " })),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    }

    fn conclusions(&self) -> Vec<String> {
        let about = |state, one: &str, several: &str| {
            let ranks = Some(self.ranks_in(state)).filter(|it| !it.is_empty())?;
            let words = if ranks.len() == 1 { one } else { several };
            Some(format!("R{} {words}", &describe_ranks(&ranks)[1..]))
        };
        let lines = [
            (self.failure.as_ref()).map(|why| format!("The group has failed: {why}")),
            about(State::Dead, "is dead.", "are dead."),
            about(State::Left, "has left the group.", "have left the group."),
            about(
                State::Frozen,
                "is frozen or cut off: it does not answer.",
                "are frozen or cut off: they do not answer.",
            ),
            about(State::Late, "is late", "are late").map(|it| it + &self.awaited_call() + "."),
            self.straggler.and_then(|it| self.ranks.get(it)).map(|it| {
                format!(
                    "The others usually wait for rank {}: it came last to {} of the latest {} \
                     calls, which cost them {:.1?}.",
                    it.rank, it.came_last, self.compared_calls, it.delay
                )
            }),
        ];
        lines.into_iter().flatten().collect()
    }

    /// Such as " for call 7, barrier, which rank 0 began 3.0s ago".
    fn awaited_call(&self) -> String {
        let ranks = self.ranks.iter();
        let inside = ranks.filter(|it| matches!(it.state, State::Waiting | State::Working));
        let words = |it: &Rank| {
            let (number, call, time) = (it.sequence?, it.call.as_ref()?, it.elapsed?);
            let rank = it.rank;
            Some(format!(
                " for call {number}, {call}, which rank {rank} began {time:.1?} ago"
            ))
        };
        let first = inside.max_by_key(|it| (it.sequence, it.elapsed));
        first.and_then(words).unwrap_or_default()
    }
}
