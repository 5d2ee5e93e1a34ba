//! A process's place in its job, as launchers describe it.

use std::path::PathBuf;

use cm_endpoint::environment::{age, launchers_job_id, variable};
use siphasher::sip::SipHasher13;

use super::launcher::{Launch, Launcher};
use super::slurm;
use super::variables::Variables;
use crate::Result;

const HAS_AGENT: &str = "TORCHELASTIC_USE_AGENT_STORE";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// The Slurm step that all the ranks are tasks of. Its job's other steps have the same job id.
    pub step: Option<String>,
}

impl Placement {
    pub fn from_env() -> Result<Self> {
        let variables = Variables {
            value: &variable,
            age: &age,
            job_id: &launchers_job_id,
        };
        variables.placement()
    }
}

/// How the ranks find rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Meeting {
    /// For want of this setting.
    Unknown(&'static str),
    At(String, u16),
    /// Through the store of torchrun's agent, which is there.
    Agent(String, u16),
    /// Through this file. The host may be known already.
    File(Option<String>, PathBuf),
}

impl Variables<'_> {
    pub fn placement(&self) -> Result<Placement> {
        let launch = Launch::of(self)?;
        let mut meeting = Meeting::Unknown("MASTER_ADDR");
        let mut is_step = launch.numbered_by == Launcher::Slurm;
        for &launcher in &launch.launchers {
            meeting = self.meeting(launcher, launch.size)?;
            if !matches!(meeting, Meeting::Unknown(_)) {
                is_step |= launcher == Launcher::Slurm;
                break;
            }
        }
        Ok(Placement {
            rank: launch.rank,
            size: launch.size,
            meeting,
            step: slurm::step(self).filter(|_| is_step),
        })
    }

    fn meeting(&self, launcher: Launcher, size: usize) -> Result<Meeting> {
        let port = self.first_of(&["MASTER_PORT"]);
        let port = port.map(|it| it.number(1, 65535)).transpose()?;
        let (mut host, mut port) = (self.get("MASTER_ADDR"), port.map(|port| port as u16));
        let is_agents = self.agent_holds_port();
        if is_agents && launcher != Launcher::Plain {
            (host, port) = (None, None);
        }
        match launcher {
            Launcher::Plain => {}
            Launcher::OpenMpi | Launcher::Pmi => {
                let (local_size, own_folder) = match launcher {
                    Launcher::Pmi => ("MPI_LOCALNRANKS", None),
                    _ => ("OMPI_COMM_WORLD_LOCAL_SIZE", self.get("PMIX_SERVER_TMPDIR")),
                };
                let on_one_host = self.get(local_size) == Some(size.to_string());
                // Across hosts, only some ranks may inherit `RANK`, and all must choose alike.
                let is_outer = on_one_host && self.master_came_with_rank();
                if (is_outer || host.is_none() || port.is_none())
                    && let Some(file) = self.file_of_job(own_folder.filter(|_| on_one_host), "")
                {
                    let host = host.filter(|_| !is_outer);
                    let host = host.or_else(|| on_one_host.then(|| "localhost".into()));
                    return Ok(Meeting::File(host, file));
                }
            }
            Launcher::Slurm => {
                if host.is_none()
                    && !slurm::starts_on_first_node(self)
                    && let Some(file) =
                        self.file_of_job(None, &slurm::step(self).unwrap_or_default())
                {
                    return Ok(Meeting::File(None, file));
                }
                host = host.or_else(|| slurm::master(self));
                port = port.or_else(|| slurm::port(self));
            }
        }
        Ok(match (host, port, launcher) {
            (None, ..) => Meeting::Unknown("MASTER_ADDR"),
            (_, None, _) => Meeting::Unknown("MASTER_PORT"),
            (Some(host), Some(port), Launcher::Plain) if is_agents => Meeting::Agent(host, port),
            (Some(host), Some(port), _) => Meeting::At(host, port),
        })
    }

    /// Whether `MASTER_PORT` is that of torchrun's store, and has not been set anew inside its job.
    fn agent_holds_port(&self) -> bool {
        // Each of its ranks has another error file.
        let torchruns = [HAS_AGENT, "TORCHELASTIC_ERROR_FILE"];
        (self.get(HAS_AGENT)).is_some_and(|value| value.eq_ignore_ascii_case("true"))
            && (self.age)(&["MASTER_PORT"]) >= (self.age)(&torchruns)
    }

    /// Whether `MASTER_PORT` is that of an outer job, each of whose ranks may start a job.
    fn master_came_with_rank(&self) -> bool {
        self.get("RANK").is_some() && (self.age)(&["MASTER_PORT"]) >= (self.age)(&["RANK"])
    }

    /// For a launcher that does not say where rank 0 is. Hosts that share the default key share a
    /// home, too.
    fn file_of_job(&self, own_folder: Option<String>, step: &str) -> Option<PathBuf> {
        let cache = || {
            self.get("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(PathBuf::from(self.get("HOME")?).join(".cache")))
        };
        let job = SipHasher13::new().hash(format!("{} {step}", (self.job_id)()?).as_bytes());
        let folder = own_folder.map(PathBuf::from);
        let folder = folder.or_else(|| Some(cache()?.join("tensorverbs")))?;
        Some(folder.join(format!("tensorverbs-job-{job:016x}")))
    }
}

#[cfg(test)]
mod tests;
