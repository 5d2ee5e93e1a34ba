//! The benchmarks, which check what arrives. Their times are not judged.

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

#[test]
#[ignore = "needs a CUDA driver"]
#[cfg(feature = "cli")]
fn the_program_measures_every_operation_on_a_gpu() {
    use crate::command_line::{PROGRAM, finish};

    let operations = "transfer,allreduce,broadcast,allgather,reducescatter,alltoall,adamw-step";
    // In the pack for another host, the program lies beside the tests.
    let packed = std::env::current_exe()
        .unwrap()
        .with_file_name("tensorverbs");
    let program = if packed.is_file() {
        packed
    } else {
        PROGRAM.into()
    };
    let mut bench = std::process::Command::new(program);
    bench.args(["bench", operations]);
    bench.args("--ranks 2 --memory gpu --bytes 30000 --runs 1 --csv".split(' '));
    let (out, _) = finish(&mut bench, 0);
    assert_eq!(out.matches("tensorverbs-shm-gpu,").count(), 7, "{out}");
}
