//! `tensorverbs status`, on hosts where no other test's job runs.

use std::process::Command;
use std::{env, fs};

use rustix::process::Signal;
use serde_json::Value;
use tensorverbs::{Link, ReduceOp};

use crate::command_line::{finish, tensorverbs};
use crate::status::{meet, processes, signal};
use crate::support::two_hosts::{set_cable_cut, with_two_hosts};
use crate::support::{Job, SharedFolder, assert_mentions, eventually};

/// From a rank, with its key and nothing else of its job.
fn status(arguments: &str) -> Command {
    let mut command = tensorverbs(&format!("status {arguments}"));
    command.env("TENSORVERBS_KEY", env::var("TENSORVERBS_KEY").unwrap());
    command
}

fn report(arguments: &str) -> Value {
    let (out, _) = finish(&mut status(&format!("--json {arguments}")), 0);
    serde_json::from_str(&out).unwrap()
}

fn column(group: &Value, field: &str) -> Value {
    let ranks = group["ranks"].as_array().unwrap();
    ranks.iter().map(|rank| rank[field].clone()).collect()
}

#[track_caller]
fn once(expected: &[&str]) -> Value {
    let mut group = Value::Null;
    eventually(|| {
        group = report("")["groups"][0].take();
        column(&group, "state") == Value::from(expected)
    });
    group
}

fn job(hosts: &[&'static str], folder: &SharedFolder) -> Job {
    let job = Job::new(Link::Tcp, hosts.len()).in_namespaces(hosts);
    (job.sharing(folder).env("MASTER_ADDR", "192.0.2.1")).env("TENSORVERBS_LINK", "auto")
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn one_host_shows_the_ranks_of_both_while_the_job_is_stuck() {
    with_two_hosts(|| {
        let folder = SharedFolder::new();
        let job = job(&["1", "1", "2", "2"], &folder);
        job.env("TENSORVERBS_JOB", "run 7").run_unjoined(|rank| {
            let group = tensorverbs::join_from_env().unwrap();
            let ids = processes(&group);
            if rank == 3 {
                let group = once(&["waiting", "waiting", "waiting", "late"]);
                assert_eq!(column(&group, "pid"), Value::from(&ids[..]));
                assert_eq!(column(&group, "sequence"), Value::from([2, 2, 2, 1]));
                assert_eq!(group["ranks"][0]["call"], "all_reduce(i32[5], max)");
                assert_eq!(group["job"], "run 7");

                let file = folder.join("trace.json");
                let (out, err) = finish(status("--trace").arg(&file), 0);
                let words = ["of job \"run 7\"", "shm+tcp", "Rank 3 is late for call 2"];
                assert_mentions(&out, &words);
                assert_eq!((out.lines().count(), &*err), (7, ""), "{out}");
                let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
                let events = trace["traceEvents"].as_array().unwrap().iter();
                let unfinished = events.filter(|it| it["args"]["has_ended"] == false);
                assert_eq!(unfinished.count(), 3);
                let (_, err) = finish(status("--trace").arg(folder.join("no/file")), 1);
                assert_mentions(err, &["cannot write", "no/file"]);

                set_cable_cut(true);
                once(&["frozen", "frozen", "waiting", "late"]);
                set_cable_cut(false);
            }
            let mut values = [rank as i32; 5];
            group.all_reduce(&mut values, ReduceOp::Max).unwrap();
            assert_eq!(values, [3; 5]);
            meet(&folder, "ended", rank, 4);
        });
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn another_hosts_frozen_and_dead_ranks_are_named() {
    with_two_hosts(|| {
        let folder = SharedFolder::new();
        job(&["2", "1", "1"], &folder)
            .env("MASTER_ADDR", "192.0.2.2")
            .victim(2)
            .run_unjoined(|rank| {
                let group = tensorverbs::join_from_env().unwrap();
                let ids = processes(&group);
                meet(&folder, "ready", rank, 3);
                if rank != 0 {
                    return eventually(|| folder.join("seen").exists());
                }
                signal(ids[1], Signal::STOP);
                signal(ids[2], Signal::KILL);
                once(&["outside", "frozen", "dead"]);
                let (out, _) = finish(&mut status(""), 0);
                assert_mentions(out, &["192.0.2.1", "Rank 1 is frozen", "Rank 2 is dead"]);

                // On its own host, nothing else is left to answer.
                let mut there = Command::new("ip");
                there.args(["netns", "exec", "1", crate::command_line::PROGRAM, "status"]);
                let (_, err) = finish(&mut there, 1);
                signal(ids[1], Signal::CONT);
                assert_mentions(err, &["1 process gives no answer", &ids[1].to_string()]);
                fs::write(folder.join("seen"), "").unwrap();
            });
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn each_job_of_a_host_is_shown_and_another_key_sees_none() {
    with_two_hosts(|| {
        let (out, err) = finish(&mut tensorverbs("status"), 1);
        assert_eq!(out, "");
        assert_mentions(err, &["no job is running on this host"]);

        let folder = SharedFolder::new();
        let job = job(&["1", "1"], &folder).env("TENSORVERBS_JOB", "private");
        job.copies(2).run_unjoined(|rank| {
            let group = tensorverbs::join_from_env().unwrap();
            let (ids, number) = (processes(&group), 2 * Job::copy() + rank);
            meet(&folder, "ready", number, 4);
            if number == 0 {
                assert_eq!(report("")["groups"].as_array().unwrap().len(), 2);
                let groups = report(&format!("--pid {}", ids[1]))["groups"].take();
                assert_eq!(groups.as_array().unwrap().len(), 1);
                assert_eq!(column(&groups[0], "pid"), Value::from(ids));
                let (_, err) = finish(&mut status("--pid 0"), 1);
                assert_mentions(err, &["has process 0"]);

                let (out, err) = finish(&mut tensorverbs("status --json"), 1);
                assert_mentions(&err, &["4 processes hold another key", "TENSORVERBS_KEY"]);
                let expected = serde_json::json!({
                    "groups": [], "silent": [], "with_another_key": 4, "of_another_release": 0
                });
                assert_eq!(serde_json::from_str::<Value>(&out).unwrap(), expected);
                assert!(group.transport().last_refusal().is_none());
                assert_eq!(group.transport().peers().len(), 1);
            }
            meet(&folder, "seen", number, 4);
            group.barrier().unwrap();
        });
    });
}
