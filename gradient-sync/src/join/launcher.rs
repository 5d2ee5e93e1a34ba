//! Which launcher started this process, where the variables of several are set.

use std::fmt;

use super::slurm;
use super::variables::{Variable, Variables};
use crate::{Error, JoinError, Result};

/// Ranks travel as 32 bits, and rank 0 keeps a table of them.
pub(super) const MAX_SIZE: usize = 1 << 20;

/// The rank in an indexed Kubernetes job.
const POD_INDEX: &str = "JOB_COMPLETION_INDEX";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Launcher {
    /// torchrun, `tensorverbs launch`, or a user.
    Plain,
    OpenMpi,
    Slurm,
    /// MPICH, Intel MPI, and others that use the process management interface.
    Pmi,
}

impl Launcher {
    const ALL: [Self; 4] = [Self::Plain, Self::OpenMpi, Self::Slurm, Self::Pmi];

    /// The names of the rank, those of the size, and one whose value differs between its jobs.
    fn names(self) -> [&'static [&'static str]; 3] {
        match self {
            Self::Plain => [&["RANK"], &["WORLD_SIZE"], &["TORCHELASTIC_RUN_ID"]],
            Self::OpenMpi => [
                &["OMPI_COMM_WORLD_RANK"],
                &["OMPI_COMM_WORLD_SIZE"],
                &["PMIX_NAMESPACE"],
            ],
            Self::Slurm => [
                &["SLURM_PROCID"],
                &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
                &[],
            ],
            Self::Pmi => [
                &["PMI_RANK", "PMI_ID"],
                &["PMI_SIZE"],
                &["I_MPI_HYDRA_UUID"],
            ],
        }
    }
}

/// What one launcher's variables say of this process.
#[derive(Clone)]
struct LauncherVariables {
    launcher: Launcher,
    rank: Option<Variable>,
    size: Option<Variable>,
}

impl LauncherVariables {
    fn of(launcher: Launcher, variables: &Variables<'_>) -> Option<Self> {
        let [ranks, sizes, _] = launcher.names();
        let (rank, size) = (variables.first_of(ranks), variables.first_of(sizes));
        let is_made = (rank.is_some() || size.is_some())
            && (launcher != Launcher::Slurm || slurm::is_task(variables));
        is_made.then_some(Self {
            launcher,
            rank,
            size,
        })
    }

    /// Only the variables in use count: Intel MPI, for one, changes Slurm's others for its ranks.
    fn age(&self, variables: &Variables<'_>) -> usize {
        let [.., job] = self.launcher.names();
        let used = self.rank.iter().chain(&self.size).map(|it| it.name);
        (variables.age)(&Vec::from_iter(used.chain(job.iter().copied())))
    }

    fn agrees_with(&self, other: &Self) -> bool {
        let agree = |own: &Option<Variable>, other: &Option<Variable>| {
            (own.as_ref().zip(other.as_ref())).is_none_or(|(a, b)| a.count() == b.count())
        };
        agree(&self.rank, &other.rank) && agree(&self.size, &other.size)
    }

    fn is_whole(&self) -> bool {
        self.rank.is_some() && self.size.is_some()
    }

    fn is_alone(&self) -> bool {
        self.size.as_ref().and_then(Variable::count) == Some(1)
    }
}

impl fmt::Display for LauncherVariables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let set = self.rank.iter().chain(&self.size);
        let set = set.map(|it| format!("{}={}", it.name, it.value));
        f.write_str(&Vec::from_iter(set).join(" "))
    }
}

/// How this process was started: by which launchers, and as which rank among so many.
pub(super) struct Launch {
    pub rank: usize,
    pub size: usize,
    /// The innermost launcher, and then those that agree with it.
    pub launchers: Vec<Launcher>,
    /// The launcher that gave the rank.
    pub numbered_by: Launcher,
}

impl Launch {
    pub fn of(variables: &Variables<'_>) -> Result<Self> {
        let claims = Launcher::ALL.map(|launcher| LauncherVariables::of(launcher, variables));
        let claims = claims.into_iter().flatten();
        let mut claims = Vec::from_iter(claims.map(|it| (it.age(variables), it)));
        claims.sort_by_key(|&(age, _)| age);
        let Some(((least_age, innermost), others)) = claims.split_first() else {
            return Self::unclaimed(variables);
        };

        let (mut own, mut launchers) = (innermost.clone(), vec![innermost.launcher]);
        let mut numbered_by = own.launcher;
        for (age, other) in others {
            if own.agrees_with(other) {
                if own.rank.is_none() {
                    (own.rank, numbered_by) = (other.rank.clone(), other.launcher);
                }
                own.size = own.size.or_else(|| other.size.clone());
                launchers.push(other.launcher);
                continue;
            }
            // A launcher of one process, such as `srun -n1`, only gave a rank somewhere to run.
            let is_outer = age > least_age || (other.is_alone() && !own.is_alone());
            if !is_outer || !own.is_whole() {
                let (one, other) = (own.to_string(), other.to_string());
                return Err(JoinError::Launchers { one, other }.into());
            }
        }

        let [ranks, sizes, _] = own.launcher.names();
        let rank = own.rank.or_else(|| variables.first_of(&[POD_INDEX]));
        let rank = rank.ok_or(Error::Unset { name: ranks[0] })?;
        let size = own.size.ok_or(Error::Unset { name: sizes[0] })?;
        let size = size.number(1, MAX_SIZE)?;
        Ok(Self {
            rank: rank.number(0, size - 1)?,
            size,
            launchers,
            numbered_by,
        })
    }

    fn unclaimed(variables: &Variables<'_>) -> Result<Self> {
        let Some(tasks) = variables.first_of(&["SLURM_NTASKS"]) else {
            let name = variables.get(POD_INDEX).map_or("RANK", |_| "WORLD_SIZE");
            return Err(Error::Unset { name });
        };
        match tasks.number(1, MAX_SIZE)? {
            1 => Ok(Self {
                rank: 0,
                size: 1,
                launchers: Vec::new(),
                numbered_by: Launcher::Plain,
            }),
            tasks => Err(JoinError::NotATask { tasks }.into()),
        }
    }
}
