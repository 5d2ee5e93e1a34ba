//! The share of the seeds that every test run has time for.

use std::process::Command;

fn simulate(arguments: &[&str]) -> String {
    let mut simulation = Command::new(env!("CARGO_BIN_EXE_simulation"));
    let output = simulation.args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn six_hundred_seeds_pass_and_meet_every_link_and_fault() {
    let counts = simulate(&["--seeds", "0..600"]);
    let faults = "Crash Freeze HostDeath NicShortage Partition PortFlap Reset Shortage";
    let faults = faults.split(' ').map(|fault| format!("faults: {fault}"));
    let links = ["rdma", "shm", "tcp"].map(|link| format!("connections on {link}"));
    let others = [
        "600 seeds passed",
        "results checked",
        "failed with cause",
        "stale handles",
    ];
    for expected in faults.chain(links).chain(others.map(String::from)) {
        assert!(counts.contains(&expected), "no {expected:?} in:\n{counts}");
    }
}

#[test]
fn a_seed_replays_its_whole_schedule_even_when_traced() {
    let mut last = String::new();
    for seed in (0..20).map(|seed| seed.to_string()) {
        let run = simulate(&["--seed", &seed]);
        assert_eq!(simulate(&["--seed", &seed, "--trace"]), run, "seed {seed}");
        assert!(run.starts_with("schedule ") && run != last);
        last = run;
    }
}
