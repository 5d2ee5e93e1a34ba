//! `launch` as one of a shell's jobs, and what its ranks write and leave behind.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{PROGRAM, finish, launch_script, tensorverbs};
use crate::support::{assert_mentions, eventually};

/// Each rank's program is behind a shell, and prints its process id.
const BEHIND_A_SHELL: &str = "sh -c 'echo $$; exec sleep 60'; true";

/// A launcher that leads a process group, as under a shell.
struct Running {
    launcher: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let command = command.process_group(0).stdout(Stdio::piped());
        let mut launcher = command.spawn().unwrap();
        let output = BufReader::new(launcher.stdout.take().unwrap());
        Self { launcher, output }
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.launcher)
    }

    fn printed_id(&mut self) -> Pid {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        id_in(&line)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}

fn id_in(line: &str) -> Pid {
    let last = line.split_whitespace().last();
    Pid::from_raw(last.unwrap().parse().unwrap()).unwrap()
}

/// The letter that `ps` shows, which is `Z` for a process that has ended.
fn state(id: Pid) -> char {
    let stat = fs::read_to_string(format!("/proc/{}/stat", id.as_raw_pid())).unwrap_or_default();
    let rest = stat.rsplit_once(") ").map(|(_, rest)| rest);
    rest.and_then(|it| it.chars().next()).unwrap_or('Z')
}

#[test]
fn under_nohup_a_hangup_ends_nothing() {
    let mut nohup = Command::new("nohup");
    let script = "trap 'exit 0' TERM; echo $$; sleep 60 & wait";
    nohup.args([PROGRAM, "launch", "--ranks", "1", "--", "sh", "-c", script]);
    let mut job = Running::start(nohup.stdin(Stdio::null()).stderr(Stdio::null()));
    let rank = job.printed_id();
    for id in [job.id(), rank] {
        kill_process(id, Signal::HUP).unwrap();
    }
    kill_process(job.id(), Signal::TERM).unwrap();
    assert!(job.launcher.wait().unwrap().success());
}

#[test]
fn ctrl_z_stops_every_rank_and_fg_continues_them() {
    let mut job = Running::start(&mut launch_script(2, BEHIND_A_SHELL));
    let all = [job.printed_id(), job.printed_id(), job.id()];
    for _ in 0..2 {
        kill_process_group(job.id(), Signal::TSTP).unwrap();
        eventually(|| all.map(state) == ['T'; 3]);
        kill_process_group(job.id(), Signal::CONT).unwrap();
        eventually(|| all.map(state) == ['S'; 3]);
    }
}

#[test]
fn a_killed_launcher_leaves_no_rank() {
    let script = BEHIND_A_SHELL.replace("60", "100");
    let mut job = Running::start(&mut launch_script(2, &script));
    let programs = [job.printed_id(), job.printed_id()];
    kill_process(job.id(), Signal::KILL).unwrap();
    eventually(|| programs.map(state) == ['Z'; 2]);
}

#[test]
fn a_progress_bar_and_a_line_with_no_end_are_shown_while_the_rank_runs() {
    for (written, shown) in [
        (r"\r1\r2", "\r[rank 0] 1\r[rank 0] 2"),
        ("loading", "[rank 0] loading"),
    ] {
        let script = format!("printf '{written}'; sleep 60");
        let mut job = Running::start(&mut launch_script(1, &script));
        let mut text = vec![0; shown.len()];
        job.output.read_exact(&mut text).unwrap();
        assert_eq!(String::from_utf8(text).unwrap(), shown);
        assert_eq!(job.launcher.try_wait().unwrap(), None);
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let full = || File::create("/dev/full").unwrap();
    for script in ["echo result", "printf result", "yes"] {
        let (_, err) = finish(launch_script(2, script).stdout(full()), 1);
        assert_mentions(err, &["cannot write the ranks' output", "No space left"]);
    }
    finish(launch_script(1, "echo result >&2").stderr(full()), 1);
}

#[test]
fn a_ranks_filter_writes_its_whole_log() {
    for (ending, status) in [("true", 0), ("sleep 60 &", 0), ("exit 1", 1)] {
        let folder = tempfile::tempdir().unwrap();
        let script = format!("exec > >(sleep 1.2; cat > log); seq 1000; {ending}");
        let mut launch = tensorverbs("launch --ranks 1 -- bash -c");
        finish(launch.arg(script).current_dir(&folder), status);
        let log = fs::read_to_string(folder.path().join("log")).unwrap();
        assert!(log.lines().eq((1..=1000).map(|it| it.to_string())));
    }
}

#[test]
fn launch_ends_though_a_rank_has_started_a_daemon() {
    let run = |script| id_in(&finish(&mut launch_script(1, script), 0).0);
    let in_its_group = run("sleep 100 & echo $!");
    eventually(|| state(in_its_group) == 'Z');
    let daemon = run("setsid sleep 60 & echo $!");
    assert_ne!(state(daemon), 'Z');
    kill_process(daemon, Signal::KILL).unwrap();
}
