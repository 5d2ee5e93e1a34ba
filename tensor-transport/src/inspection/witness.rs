//! Reading a rank's journal for someone else.

use std::sync::Arc;

use cm_endpoint::Link;
use smallvec::SmallVec;

use super::{Account, CallRecord, Snapshot};
use crate::journal::{CAPACITY, Entry, Journal, Label};

/// With these two limits, a gossiped snapshot is under 420 bytes.
const GOSSIPED_CALLS: usize = 32;
const CALL_BYTES: usize = 128;

pub(crate) type Describe = fn(Label) -> String;

/// What is copied while the engine is locked, so that the rest can be read after that.
pub(crate) struct Witness {
    pub journal: Arc<Journal>,
    pub describe: Option<Describe>,
    pub links: SmallVec<[Link; 3]>,
    pub awaited: Option<usize>,
    pub failure: Option<Arc<str>>,
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl Witness {
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot_of(&self.journal.latest(GOSSIPED_CALLS).entries)
    }

    pub fn account(&self) -> Account {
        let excerpt = self.journal.latest(CAPACITY);
        let record = |entry: &Entry| CallRecord {
            sequence: entry.number,
            call: self.call_of(entry),
            began: excerpt.taken - entry.age,
            duration: entry.duration.unwrap_or(entry.age),
            has_ended: entry.duration.is_some(),
        };
        Account {
            snapshot: self.snapshot_of(&excerpt.entries),
            failure: self.failure.as_deref().map(String::from),
            calls: excerpt.entries.iter().map(record).collect(),
        }
    }

    fn snapshot_of(&self, entries: &[Entry]) -> Snapshot {
        let latest = entries.last();
        let is_in_call = latest.is_some_and(|it| it.duration.is_none());
        let durations = entries.iter().filter_map(|it| it.duration);
        Snapshot {
            host: host_name(),
            process: std::process::id(),
            links: self.links.clone(),
            sequence: latest.map_or_else(|| self.journal.number().unwrap_or(0), |it| it.number),
            call: latest.map(|it| self.call_of(it)),
            is_in_call,
            awaited: self.awaited.filter(|_| is_in_call),
            elapsed: latest.map(|it| it.age - it.duration.unwrap_or_default()),
            durations: Vec::from_iter(
                durations.map(|it| it.as_micros().try_into().unwrap_or(u32::MAX)),
            ),
        }
    }

    fn call_of(&self, entry: &Entry) -> String {
        let mut call = (self.describe).map_or_else(|| "a call".into(), |it| it(entry.label));
        while call.len() > CALL_BYTES {
            call.pop();
        }
        call
    }
}
