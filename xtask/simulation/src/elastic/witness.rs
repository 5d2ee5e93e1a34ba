//! Follows the changes of a group in its log, to check its agreements and to aim faults at them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::{Event, Metadata};

use crate::os::{self, ProcessId};
use crate::verdict;

/// A moment in the change of a group.
#[derive(Clone, Copy, Debug)]
pub enum Cue {
    Failure,
    Proposal,
    Decision,
}

/// For each cue, the processes that have given it.
static GIVERS: Mutex<[Vec<ProcessId>; 3]> = Mutex::new([const { Vec::new() }; 3]);
/// By the id of the group that it ends.
static DECISIONS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
/// By group and leader, how many ranks have accepted the proposal.
static ACCEPTANCES: Mutex<BTreeMap<[String; 2], usize>> = Mutex::new(BTreeMap::new());

pub fn hears(metadata: &Metadata<'_>) -> bool {
    metadata.is_event() && metadata.target().starts_with("gradient_sync::group")
}

pub fn note(event: &Event<'_>) {
    let mut fields = BTreeMap::new();
    event.record(&mut |field: &Field, value: &dyn Debug| {
        fields.insert(field.name(), format!("{value:?}"));
    });
    let cue = match fields["message"].as_str() {
        "a call has failed, and the group shrinks" => Cue::Failure,
        "this rank proposes the next group" => Cue::Proposal,
        "the ranks have agreed on the next group" => {
            check_decision(&fields["group"], &fields["decision"]);
            Cue::Decision
        }
        "this rank accepts" => return note_acceptance(&fields),
        _ => return,
    };
    GIVERS.lock().unwrap()[cue as usize].push(os::own_process());
    verdict::count(format!("cues: {cue:?}"));
}

/// What a majority has accepted is decided, even if its leader dies before any rank has heard so.
fn note_acceptance(fields: &BTreeMap<&str, String>) {
    let mut acceptances = ACCEPTANCES.lock().unwrap();
    let round = ["group", "leader"].map(|name| fields[name].clone());
    let count = acceptances.entry(round).or_default();
    *count += 1;
    if 2 * *count > fields["size"].parse().expect("it is a number") {
        check_decision(&fields["group"], &fields["decision"]);
        verdict::count("acceptances by a majority");
    }
}

fn check_decision(group: &str, decision: &str) {
    let mut decisions = DECISIONS.lock().unwrap();
    let first = decisions
        .entry(group.into())
        .or_insert_with(|| decision.into());
    if first != decision {
        verdict::fail(format_args!(
            "one agreement gave both {first} and {decision}"
        ));
    }
}

pub fn count(cue: Cue) -> usize {
    GIVERS.lock().unwrap()[cue as usize].len()
}

/// Who gave the cue after it had been given `count` times.
pub fn giver(cue: Cue, count: usize) -> Option<ProcessId> {
    GIVERS.lock().unwrap()[cue as usize].get(count).copied()
}
