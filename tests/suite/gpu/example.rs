//! The benchmark, which checks what arrives. Its times are not judged.

#[allow(dead_code, reason = "its `main` reads the command line")]
#[path = "../../../examples/gpu_bench.rs"]
mod gpu_bench;

use tensorverbs::Link;

use crate::support::Job;

#[test]
#[ignore = "needs a CUDA driver"]
fn the_benchmark_moves_the_right_values() {
    Job::new(Link::Shm, 2).run(|group| gpu_bench::run(group, vec![1]).unwrap());
}
