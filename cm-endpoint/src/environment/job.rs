//! The id that a launcher gives its job.

use super::lineage::{option_of_ancestor, youngest_first};

/// The id from the innermost launcher that gives one.
pub fn launchers_job_id() -> Option<String> {
    let marks = [
        "TORCHELASTIC_RUN_ID",
        "PMIX_NAMESPACE",
        "I_MPI_HYDRA_UUID",
        "PMI_RANK",
        "SLURM_JOB_ID",
        "PMI_JOBID",
    ];
    let id_from = |(name, value): (&str, String)| match (name, &*value) {
        // torchrun gives every job this id unless it is told another.
        ("TORCHELASTIC_RUN_ID", "none") => None,
        // MPICH puts no id in a variable, and kills a job whose rank asks through `PMI_FD` and
        // then does not finalize. Its mpiexec has one host and port for the job's life.
        ("PMI_RANK", _) => option_of_ancestor("hydra_pmi_proxy", "--control-port"),
        _ => Some(value),
    };
    youngest_first(&marks).into_iter().find_map(id_from)
}
