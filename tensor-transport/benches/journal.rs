//! What a collective pays to be kept in its rank's ring of calls. Exits with 1 if that is over the
//! target.

#[path = "../src/journal/mod.rs"]
#[allow(unused, reason = "only the writer's side is measured")]
mod journal;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use self::journal::Journal;

const TARGET: f64 = 50.;
const ROUNDS: usize = 21;
const CALLS: u64 = 1_000_000;

fn main() -> ExitCode {
    let journal = Journal::new();
    journal.start_numbering();
    let mut times = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        for number in 0..CALLS {
            black_box(&journal).label_next([number; 3]);
            black_box(&journal).begin();
            black_box(&journal).end();
        }
        start.elapsed().as_nanos() as f64 / CALLS as f64
    });
    assert_eq!(journal.number(), Some(ROUNDS as u64 * CALLS));
    times.sort_by(f64::total_cmp);
    let (time, best) = (times[ROUNDS / 2], times[0]);
    let (remark, verdict) = match time < TARGET {
        true => ("", ExitCode::SUCCESS),
        false => (", MISSED", ExitCode::FAILURE),
    };
    println!("| ns | median | best round | target |\n|---|--:|--:|--:|");
    println!("| recording a call | {time:.1} | {best:.1} | {TARGET}{remark} |");
    verdict
}
