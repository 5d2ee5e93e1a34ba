//! One launcher's variables inside another's. A shell stands in for each launcher.

use std::net::Ipv4Addr;

use super::shell::{assert_group, shell};
use crate::support::{assert_mentions, reserve_port};

const LAUNCHERS: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
    ["PMI_RANK", "PMI_SIZE"],
];

#[test]
fn the_launcher_that_started_the_process_decides_and_a_tie_names_both() {
    let (_reservation, master) = reserve_port(Ipv4Addr::LOCALHOST.into());
    let master = format!("MASTER_ADDR=localhost MASTER_PORT={}", master.port());
    for (index, [rank, size]) in LAUNCHERS.into_iter().enumerate() {
        let [old_rank, old_size] = LAUNCHERS[(index + 3) % 4];
        let left_over = format!("{old_rank}=0 {old_size}=1");
        let ranks = format!("for i in 0 1 2; do {rank}=$i {size}=3 $BENCH & done; wait");
        assert_group(&format!("{master} {left_over} sh -c '{ranks}'"), 3, "shm");
    }
    let tie = "RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 $BENCH";
    let both = ["RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=3"];
    assert_mentions(shell(tie, 2).1, &both);
}

#[test]
fn the_job_id_is_the_inner_launchers() {
    let home = tempfile::tempdir().unwrap();
    let job = "PMI_SIZE=2 MPI_LOCALNRANKS=2 I_MPI_HYDRA_UUID=7";
    // As when only the ranks on mpirun's own host inherit the outer id.
    let rank = |rank| format!("TORCHELASTIC_RUN_ID={rank} sh -c 'PMI_RANK={rank} {job} $BENCH; :'");
    let script = format!("HOME={:?}; {} & {}; wait", home.path(), rank(0), rank(1));
    assert_group(&format!("export HOME XDG_CACHE_HOME=; {script}"), 2, "shm");
}

#[test]
fn launch_and_bench_start_jobs_of_their_own_under_torchrun() {
    let torchrun = "export TORCHELASTIC_USE_AGENT_STORE=True RANK=0 WORLD_SIZE=1 MASTER_PORT=29500";
    for job in ["$TV launch --ranks 2 -- $BENCH", "$BENCH --ranks 2"] {
        assert_group(&format!("{torchrun}; {job}"), 2, "shm");
    }
}

#[test]
fn a_process_in_a_slurm_allocation_is_told_to_use_srun() {
    let job = "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=localhost";
    for place in [
        "",
        "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1",
        "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=38021",
    ] {
        let (_, err) = shell(&format!("{job} {place} $BENCH"), 2);
        assert_mentions(err, &["allocation of 4 tasks", "with srun"]);
    }
}
