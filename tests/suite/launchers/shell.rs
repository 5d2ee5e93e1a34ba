//! Scripts that start jobs as a user would.

use std::env;
use std::process::Command;

use crate::command_line::{PROGRAM, finish};

/// Runs `script`, checks its status, and returns its output and its errors. `$TV` is the program,
/// `$BENCH` a short job, and `$TORCHRUN` and the like are the launchers that xtask has installed.
#[track_caller]
pub fn shell(script: &str, status: i32) -> (String, String) {
    let mut bash = Command::new("timeout");
    bash.args(["200", "bash", "-c", script]).envs([
        ("TV", PROGRAM),
        (
            "BENCH",
            &format!("{PROGRAM} bench allreduce --bytes=64KiB --runs=3"),
        ),
        ("TENSORVERBS_KEY", "launchers"),
        ("TENSORVERBS_TIMEOUT", "60"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ]);
    // Slurm's nodes claim enough cores, and there this would put all ranks on the first.
    if env::var_os("SLURM_CONF").is_none() {
        bash.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
    }
    for name in ["TORCHRUN", "OPEN_MPI", "MPICH", "INTEL_MPI"] {
        bash.envs(env::var_os(format!("TENSORVERBS_TEST_{name}")).map(|path| (name, path)));
    }
    finish(&mut bash, status)
}

/// Checks that `script` runs `$BENCH` in exactly one group.
#[track_caller]
pub fn assert_group(script: &str, size: usize, link: &str) {
    let (out, err) = shell(script, 0);
    let headings = Vec::from_iter(out.lines().filter(|line| line.contains("allreduce: ")));
    let is_right = |line: &str| line.contains(&format!("ranks {size},")) && line.contains(link);
    assert!(
        matches!(headings[..], [line] if is_right(line)),
        "{script}\n{out}{err}"
    );
}
