//! The examples, which check their own results.

#[path = "../../examples/all_reduce.rs"]
mod all_reduce;

use tensorverbs::Link;

use crate::support::Job;

#[test]
fn all_reduce_gives_every_rank_the_sum() {
    Job::new(Link::Shm, 3).run_unjoined(|_| all_reduce::main().unwrap());
}
