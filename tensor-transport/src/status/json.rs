//! A report for programs.

use serde::{Serialize, Serializer};
use serde_json::json;

use super::{Rank, Status, Survey};

/// The object of `tensorverbs status --json`.
impl Serialize for Survey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let object = json!({
            "groups": self.groups,
            "silent": self.silent,
            "with_another_key": self.with_another_key,
            "of_another_release": self.of_another_release,
        });
        object.serialize(serializer)
    }
}

/// A group in `tensorverbs status --json`.
impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let object = json!({
            "name": self.name,
            // As a number, it would lose digits in many parsers.
            "id": format!("{:x}", self.id),
            "job": self.job,
            "failure": self.failure,
            "ranks": self.ranks,
            "compared_calls": self.compared_calls,
            "straggler": self.straggler,
        });
        object.serialize(serializer)
    }
}

/// A rank in `tensorverbs status --json`. Its latest calls are left to the [trace](super::trace).
impl Serialize for Rank {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let object = json!({
            "rank": self.rank,
            "job_rank": self.job_rank,
            "host": self.host,
            "address": self.address,
            "pid": self.process,
            "links": Vec::from_iter(self.links.iter().map(ToString::to_string)),
            "state": self.state.to_string(),
            "sequence": self.sequence,
            "call": self.call,
            "elapsed_seconds": self.elapsed.map(|it| it.as_secs_f64()),
            "waits_for": self.waits_for,
            "came_last": self.came_last,
            "delay_seconds": self.delay.as_secs_f64(),
        });
        object.serialize(serializer)
    }
}
