//! The ranks' latest calls, in the Trace Event Format that Perfetto and `chrome://tracing` open.

use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use serde_json::{Value, json};

use super::{CallRecord, Rank, Status};

/// The latest calls of these groups, as the JSON of a trace that Perfetto opens. Each process has a
/// track for each of its groups. The times are by the hosts' own clocks, from the earliest call on.
pub fn trace(groups: &[Status]) -> String {
    let calls = groups
        .iter()
        .flat_map(|it| &it.ranks)
        .flat_map(|it| &it.calls);
    let start = calls.map(|it| it.began).min();
    let start = start.unwrap_or(SystemTime::UNIX_EPOCH);
    let (mut events, mut processes, mut track) = (Vec::new(), HashMap::default(), 0);
    for group in groups {
        for rank in group.ranks.iter().filter(|it| !it.calls.is_empty()) {
            // Real ids repeat between hosts. Perfetto wants a track's to differ from every process's.
            track += 2;
            let identity = (&rank.host, rank.process);
            let process = *processes.entry(identity).or_insert_with(|| {
                events.push(naming(
                    "process_name",
                    (track - 1, track),
                    process_name(rank),
                ));
                track - 1
            });
            let name = format!("rank {} in {}", rank.rank, group.title());
            events.push(naming("thread_name", (process, track), name));
            let slices = rank.calls.iter();
            events.extend(slices.map(|call| slice(call, (process, track), start)));
        }
    }
    format!("{{\"traceEvents\":[\n{}\n]}}\n", events.join(",\n"))
}

fn process_name(rank: &Rank) -> String {
    let (number, host) = (rank.job_rank.unwrap_or(rank.rank), rank.host.as_deref());
    let (host, process) = (host.unwrap_or_default(), rank.process.unwrap_or_default());
    format!("rank {number} ({host}, pid {process})")
}

fn naming(what: &str, (process, track): (usize, usize), name: String) -> String {
    json!({"ph": "M", "name": what, "pid": process, "tid": track, "args": {"name": name}})
        .to_string()
}

fn slice(call: &CallRecord, (process, track): (usize, usize), start: SystemTime) -> String {
    let microseconds = |time: Duration| Value::from(time.as_nanos() as f64 / 1e3);
    let event = json!({
        "ph": "X",
        "name": call.call.split('(').next(),
        "pid": process,
        "tid": track,
        "ts": microseconds(call.began.duration_since(start).unwrap_or_default()),
        "dur": microseconds(call.duration),
        "args": {"call": call.call, "sequence": call.sequence, "has_ended": call.has_ended},
    });
    event.to_string()
}
