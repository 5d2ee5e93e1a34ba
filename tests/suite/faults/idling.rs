//! What doing nothing costs.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use tensorverbs::Link;

use crate::support::Job;
use crate::support::clock::load_during;

on_every_link!(idle_groups_and_a_wait_for_a_late_rank_leave_the_core_alone);

/// Long enough for heartbeats to count.
const SPELL: Duration = Duration::from_secs(2);

/// How often this process's threads have gone to sleep.
fn sleeps() -> u64 {
    let of_thread = |thread: fs::DirEntry| {
        let table = fs::read_to_string(thread.path().join("status")).unwrap();
        let row = (table.lines()).find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
        row.unwrap().trim().parse::<u64>().unwrap()
    };
    let threads = fs::read_dir("/proc/self/task").unwrap();
    threads.flatten().map(of_thread).sum()
}

#[track_caller]
fn assert_light(limit: f64, work: impl FnOnce()) {
    let before = sleeps();
    let load = load_during(work);
    let count = sleeps() - before;
    // Each group sends and gets a heartbeat every second. Polling every millisecond would make 2,000.
    assert!(count < 200, "{count} wake-ups");
    // An emulated processor's time can only show that nothing spins.
    let is_emulated = Path::new("/run/job/ready.1").exists();
    let limit = if is_emulated { 0.5 } else { limit };
    assert!(load < limit, "{load} of a core");
}

fn idle_groups_and_a_wait_for_a_late_rank_leave_the_core_alone(link: Link) {
    Job::new(link, 2).run_unjoined(|rank| {
        let groups = [(); 8].map(|()| tensorverbs::join_from_env().unwrap());
        assert!(groups.iter().all(|it| it.links().eq([(1 - rank, link)])));
        thread::sleep(SPELL / 10);
        assert_light(0.01, || thread::sleep(SPELL));
        if rank == 0 {
            assert_light(0.05, || groups[0].barrier().unwrap());
        } else {
            thread::sleep(SPELL);
            groups[0].barrier().unwrap();
        }
        // No rank may leave while the other still counts.
        groups[0].barrier().unwrap();
    });
}
