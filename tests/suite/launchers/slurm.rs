//! A real Slurm cluster, with `node1` at 192.0.2.1 and `node2` at 192.0.2.2, and the other launchers
//! inside it. `cargo xtask test launchers` starts it, and runs these in turn on its login host.

use super::real::MPI_LAUNCHERS;
use super::shell::{assert_group, shell};
use crate::support::assert_mentions;

const TORCHRUN: &str = "$TORCHRUN --no-python --nnodes 2 --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-endpoint node1:29400 --rdzv-id run7";

/// A script that runs `body` as a batch job, and prints its output.
fn batch(options: &str, body: &str) -> String {
    let submit = format!("sbatch --quiet --wait {options} --output $HOME/out --wrap '{body}'");
    format!("{submit}; status=$?; cat $HOME/out; exit $status")
}

/// Ways to start two ranks on each node.
fn jobs_of_four() -> Vec<String> {
    let mpiruns = MPI_LAUNCHERS.map(|mpirun| format!("{mpirun} -n 4"));
    let others = [
        "srun".into(),
        format!("srun -n2 --ntasks-per-node=1 {TORCHRUN}"),
    ];
    others.into_iter().chain(mpiruns).collect()
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn srun_starts_a_job_however_it_places_the_tasks() {
    for (options, size, link) in [
        ("-N2 -n4", 4, "tcp"),
        ("-N2 -n3 --distribution=cyclic", 3, "tcp"),
        ("-N2 -n2 --mpi=pmi2", 2, "tcp"),
        ("-n2 --nodelist=node2", 2, "shm"),
        (
            "-n2 --nodelist=node2,node1 --distribution=arbitrary",
            2,
            "tcp",
        ),
        (
            "-n1 --nodelist=node2 $BENCH : -n2 --nodelist=node1",
            3,
            "tcp",
        ),
    ] {
        assert_group(&format!("srun {options} $BENCH"), size, link);
    }
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn every_launcher_works_in_an_allocation_and_in_a_batch_job() {
    const NODES: &str = "-N2 --ntasks-per-node=2";
    for job in jobs_of_four() {
        assert_group(&format!("salloc {NODES} {job} $BENCH"), 4, "tcp");
        assert_group(&batch(NODES, &format!("{job} $BENCH")), 4, "tcp");
    }
    for job in [
        "$TV launch --ranks 3",
        "$MPICH -launcher fork -hosts localhost -n 3",
    ] {
        assert_group(&batch(NODES, &format!("{job} $BENCH")), 3, "shm");
        assert_group(&format!("srun -n1 {job} $BENCH"), 3, "shm");
    }
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn a_process_that_srun_did_not_start_is_told_so() {
    let terminal = |command| format!("script --quiet --return --command \"{command}\" /dev/null");
    for script in [
        "salloc -n4 $BENCH".into(),
        batch("-n4", "$BENCH"),
        // Only task 0 has the terminal, and the shells of the others end at once.
        terminal("srun -n4 --pty bash -mc 'test -t 0 || exit 0; $BENCH; exit'"),
    ] {
        let (out, err) = shell(&script, 2);
        assert_mentions(out + &err, &["allocation of 4 tasks", "with srun"]);
    }
    assert_group(&terminal("srun -n4 --pty $BENCH"), 4, "shm");
    assert_group(&batch("-n1", "$BENCH"), 1, "");
    assert_mentions(shell(&batch("-n4", "$TV doctor"), 0).0, &["node"]);
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn a_users_variables_complete_slurms_or_are_named() {
    let both = "sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec $BENCH'";
    assert_group(&format!("srun -N2 -n4 {both}"), 4, "tcp");
    let size = "export WORLD_SIZE=$SLURM_NTASKS; srun $BENCH";
    assert_group(&batch("-N2 -n4", size), 4, "tcp");
    let step = |rank| format!("RANK={rank} srun -N1 -n1 --nodelist=node$((1 + {rank})) $BENCH");
    let master = "export WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500";
    let steps = format!("{master}; {} & {}; wait", step(0), step(1));
    assert_group(&batch("-N2 -n2", &steps), 2, "tcp");
    let (_, err) = shell("RANK=0 WORLD_SIZE=1 srun -n3 $BENCH", 2);
    assert_mentions(err, &["RANK=0 WORLD_SIZE=1", "SLURM_PROCID=2"]);
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn the_steps_of_a_job_run_side_by_side() {
    let steps = "for i in 1 2 3; do srun --overlap -N2 -n2 $BENCH & done; wait";
    let (out, err) = shell(&batch("-N2 -n6", steps), 0);
    assert_eq!(out.matches("ranks 2,").count(), 3, "{out}{err}");
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn every_launcher_needs_one_port_for_each_rank_of_a_host() {
    let settings = "export TENSORVERBS_PORTS=29600-29601 TENSORVERBS_INTERFACE=eth0";
    for job in jobs_of_four() {
        let job = format!("salloc -N2 --ntasks-per-node=2 {job} $BENCH");
        assert_group(&format!("{settings}; {job}"), 4, "tcp");
    }
}

#[test]
#[ignore = "needs the Slurm cluster"]
fn the_masters_variables_apply_under_every_launcher() {
    // Rank 0 is on node1, so the job works only if the ranks ignore these.
    let master = "export MASTER_ADDR=node2 MASTER_PORT=29500 TENSORVERBS_TIMEOUT=2";
    for job in ["srun"].into_iter().chain(MPI_LAUNCHERS) {
        let job = format!("salloc -N2 --ntasks-per-node=1 {job} sh -c '$BENCH; true'");
        let (_, err) = shell(&format!("{master}; {job}"), 0);
        assert_mentions(err, &["rank 0 did not answer at node2:29500"]);
        let right = master.replace("node2", "node1");
        assert_group(&format!("{right}; TENSORVERBS_TIMEOUT=60 {job}"), 2, "tcp");
    }
}
