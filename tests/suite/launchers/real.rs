//! The real launchers, on one host. `cargo xtask test launchers` installs them, and runs these.

use std::env;
use std::net::Ipv4Addr;
use std::process::Command;

use super::shell::{assert_group, shell};
use crate::support::{assert_mentions, reserve_port};

pub const MPI_LAUNCHERS: [&str; 3] = ["$OPEN_MPI", "$MPICH", "$INTEL_MPI"];

#[test]
#[ignore = "needs three MPIs"]
fn each_mpi_starts_a_job_whatever_is_left_over() {
    for mpirun in MPI_LAUNCHERS {
        assert_group(&format!("{mpirun} -n 3 $BENCH"), 3, "shm");
        for size in [1, 3] {
            let left_over = format!("RANK=0 WORLD_SIZE={size} MASTER_ADDR=localhost");
            assert_group(
                &format!("export {left_over}; {mpirun} -n 3 $BENCH"),
                3,
                "shm",
            );
        }
    }
}

#[test]
#[ignore = "needs three MPIs"]
fn two_jobs_of_each_mpi_stay_apart() {
    for mpirun in MPI_LAUNCHERS {
        // Both jobs have a rank 0 waiting when the first rank 1 comes.
        let job = |late| format!("{mpirun} -n 1 $BENCH : -n 1 sh -c 'sleep {late}; $BENCH'");
        let (out, err) = shell(&format!("{} & {} && wait $!", job(1), job(2)), 0);
        assert_eq!(out.matches("ranks 2,").count(), 2, "{out}{err}");
    }
}

#[test]
#[ignore = "needs three MPIs and PyTorch"]
fn the_inner_of_two_launchers_decides() {
    let torchrun = "$TORCHRUN --standalone --local-addr 127.0.0.1 --no-python --nproc-per-node";
    for (outer, inner) in [
        (torchrun, "$OPEN_MPI -n"),
        (torchrun, "$MPICH -n"),
        (torchrun, "$TV launch --ranks"),
        (torchrun, torchrun),
        ("$OPEN_MPI -n", torchrun),
        ("$MPICH -n", "$OPEN_MPI -n"),
        ("$INTEL_MPI -n", "$TV launch --ranks"),
        ("$TV launch --ranks", "$INTEL_MPI -n"),
    ] {
        let (out, err) = shell(&format!("{outer} 2 {inner} 3 $BENCH"), 0);
        assert_eq!(out.matches("ranks 3,").count(), 2, "{outer}: {out}{err}");
    }
}

#[test]
#[ignore = "needs Open MPI, and builds candle"]
fn mpirun_trains_a_candle_model_as_one_process_does() {
    // Cargo builds the example, and has mpirun start it, as the manual says.
    let mpirun = env::var("TENSORVERBS_TEST_OPEN_MPI").unwrap();
    let words = [&mpirun, "--allow-run-as-root", "--oversubscribe", "-n", "3"];
    let output = Command::new(env!("CARGO"))
        .args(["run", "--features=candle", "--example=candle_digits"])
        .args(["--config", &format!("target.'cfg(unix)'.runner={words:?}")])
        .env("TENSORVERBS_KEY", "real launchers")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_mentions(
        String::from_utf8_lossy(&output.stdout),
        &["all 3 ranks hold the same weights", "one-process run"],
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn torchrun_with_a_restart() {
    let (_reservation, master) = reserve_port(Ipv4Addr::LOCALHOST.into());
    // At first rank 2 fails without joining, so rank 0 is killed with its address in the store.
    let rank =
        r#"if [ "$TORCHELASTIC_RESTART_COUNT$RANK" = 02 ]; then sleep 1; exit 1; fi; exec $BENCH"#;
    let fixed = format!("--master-addr 127.0.0.1 --master-port {}", master.port());
    for rendezvous in [&fixed, "--standalone --local-addr 127.0.0.1"] {
        let options = format!("{rendezvous} --nproc-per-node 3 --max-restarts 1 --no-python");
        assert_group(&format!("$TORCHRUN {options} sh -c '{rank}'"), 3, "shm");
    }
}
