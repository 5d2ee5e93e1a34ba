//! From what each rank has said, or that it has said nothing, to a report. It does no I/O.

use std::time::{Duration, Instant};

use super::{Rank, State, Status, straggler};
use crate::engine::printable;
use crate::inspection::{Account, Finding, Member, Roster, host_name};

/// No answer was given before `since`.
pub(crate) fn assess(roster: Roster, findings: Vec<Finding>, since: Instant) -> Status {
    let awaited_call = findings
        .iter()
        .filter_map(|it| call_begun_before(it, since));
    let awaited_call = awaited_call.max().unwrap_or(0);
    let snapshots = Option::<Vec<_>>::from_iter(findings.iter().map(Finding::snapshot));
    let comparison = straggler::compare(&snapshots.unwrap_or_default());
    let failure = findings.iter().find_map(|finding| match finding {
        Finding::Answer(account, _) => account.failure.as_deref().map(printable),
        _ => None,
    });
    let members = roster.members.iter().zip(findings).enumerate();
    let mut ranks = Vec::from_iter(
        members.map(|(rank, (member, finding))| rank_of(rank, member, finding, awaited_call)),
    );
    for (rank, tally) in ranks.iter_mut().zip(&comparison.tallies) {
        (rank.came_last, rank.delay) = (tally.came_last, tally.delay);
    }
    Status {
        name: printable(&roster.name),
        id: roster.id,
        job: printable(&roster.job),
        failure,
        ranks,
        compared_calls: comparison.calls,
        straggler: comparison.straggler(),
    }
}

/// The ranks of a running job answer at different moments, and so from different calls. Only a call
/// that began before any of them answered shows that another rank is behind.
fn call_begun_before(finding: &Finding, since: Instant) -> Option<u64> {
    let Finding::Answer(account, at) = finding else {
        return None;
    };
    let snapshot = &account.snapshot;
    let is_older = snapshot.elapsed? >= at.saturating_duration_since(since);
    (snapshot.is_in_call && is_older).then_some(snapshot.sequence)
}

fn rank_of(rank: usize, member: &Member, finding: Finding, awaited_call: u64) -> Rank {
    let unanswered = |state| Rank {
        rank,
        job_rank: member.job_rank,
        host: None,
        address: member.peer.address(),
        process: None,
        links: Vec::new(),
        state,
        sequence: None,
        call: None,
        elapsed: None,
        waits_for: None,
        came_last: 0,
        delay: Duration::ZERO,
        calls: Vec::new(),
    };
    let mut account = match finding {
        Finding::Answer(account, _) => account,
        Finding::Silence(process) => {
            return Rank {
                host: process.map(|_| host_name()),
                process,
                ..unanswered(State::Frozen)
            };
        }
        Finding::Gone if !member.has_left => return unanswered(State::Dead),
        Finding::Gone | Finding::Left => return unanswered(State::Left),
    };
    let state = state_of(&account, awaited_call);
    (account.calls.iter_mut()).for_each(|it| it.call = printable(&it.call));
    let snapshot = account.snapshot;
    Rank {
        host: Some(printable(&snapshot.host)),
        process: Some(snapshot.process),
        links: snapshot.links.to_vec(),
        sequence: Some(snapshot.sequence),
        call: snapshot.call.as_deref().map(printable),
        elapsed: snapshot.elapsed,
        waits_for: snapshot.awaited,
        calls: account.calls,
        ..unanswered(state)
    }
}

fn state_of(account: &Account, awaited_call: u64) -> State {
    let snapshot = &account.snapshot;
    match (snapshot.is_in_call, snapshot.awaited) {
        (true, Some(_)) => State::Waiting,
        (true, None) => State::Working,
        _ if account.failure.is_some() => State::Failed,
        _ if snapshot.sequence < awaited_call => State::Late,
        _ => State::Outside,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspection::Snapshot;

    /// Rank 0 has ended call 4. Rank 1 answers 10 ms after the asking began, so far into call 5.
    fn states(into_call: u64) -> Vec<State> {
        let since = Instant::now();
        let findings = [(4, false), (5, true)].map(|(sequence, is_in_call)| {
            let snapshot = Snapshot {
                host: "a".into(),
                process: 1,
                links: Default::default(),
                sequence,
                call: None,
                is_in_call,
                awaited: is_in_call.then_some(0),
                elapsed: Some(Duration::from_millis(into_call)),
                durations: Vec::new(),
            };
            Finding::of_snapshot(snapshot, since + Duration::from_millis(10))
        });
        let members = [1, 2].map(|number| Member {
            peer: postcard::from_bytes(&[number, 0]).unwrap(),
            job_rank: None,
            has_left: false,
        });
        let roster = Roster {
            id: 0,
            name: "group".into(),
            job: String::new(),
            members: members.into(),
        };
        let ranks = assess(roster, findings.into(), since).ranks;
        ranks.iter().map(|it| it.state).collect()
    }

    #[test]
    fn a_rank_is_not_late_for_a_call_that_may_have_begun_after_it_answered() {
        assert_eq!(states(9), [State::Outside, State::Waiting]);
        assert_eq!(states(11), [State::Late, State::Waiting]);
    }
}
