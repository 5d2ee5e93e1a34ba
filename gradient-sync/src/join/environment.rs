//! A process's place in its job, as launchers describe it.

use std::hash::Hasher;
use std::path::PathBuf;

use tensor_transport::channel::environment::variable;

use crate::{Error, Result};

/// Ranks travel as 32 bits, and rank 0 keeps a table of them.
pub(super) const MAX_SIZE: usize = 1 << 20;

/// Ports made from a Slurm job's number. Linux gives outgoing connections higher ones.
const SLURM_PORTS: std::ops::Range<u64> = 20000..32000;

#[derive(Clone, Copy)]
enum Launcher {
    Plain,
    OpenMpi,
    Slurm,
}

/// The names of the rank and the size. The two always come from one launcher, because an outer
/// launcher's variables stay set inside an inner one.
const LAUNCHERS: [(Launcher, [&str; 2]); 3] = [
    (Launcher::Plain, ["RANK", "WORLD_SIZE"]),
    (
        Launcher::OpenMpi,
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ),
    (Launcher::Slurm, ["SLURM_PROCID", "SLURM_NTASKS"]),
];
/// The rank in an indexed Kubernetes job.
const POD_INDEX: &str = "JOB_COMPLETION_INDEX";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// The Slurm step that all the ranks are tasks of. Its job's other steps have the same job id.
    pub step: Option<String>,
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

pub(super) struct Variables<F>(pub F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name)
    }

    fn number(&self, name: &'static str, least: usize, most: usize) -> Result<Option<usize>> {
        let parse = |value: String| {
            let number = value.parse().ok().filter(|n| (least..=most).contains(n));
            number.ok_or_else(|| Error::Setting {
                name,
                value,
                expected: format!("a number from {least} to {most}"),
            })
        };
        self.get(name).map(parse).transpose()
    }

    pub fn placement(&self) -> Result<Placement> {
        let is_used =
            |(_, names): &(_, [&str; 2])| names.iter().any(|name| self.get(name).is_some());
        let (launcher, [rank, size]) = LAUNCHERS.into_iter().find(is_used).unwrap_or(LAUNCHERS[0]);
        let rank = [rank, POD_INDEX]
            .into_iter()
            .find(|name| self.get(name).is_some())
            .ok_or(Error::Unset { name: rank })?;
        let size = self
            .number(size, 1, MAX_SIZE)?
            .ok_or(Error::Unset { name: size })?;
        let rank = self.number(rank, 0, size - 1)?.unwrap_or(0);
        Ok(Placement {
            rank,
            size,
            meeting: self.meeting(launcher, size)?,
            step: (self.get("SLURM_STEP_ID")).filter(|_| matches!(launcher, Launcher::Slurm)),
        })
    }

    fn meeting(&self, launcher: Launcher, size: usize) -> Result<Meeting> {
        let mut host = self.get("MASTER_ADDR");
        let mut port = self
            .number("MASTER_PORT", 1, 65535)?
            .map(|port| port as u16);
        match launcher {
            Launcher::Plain => {}
            Launcher::OpenMpi if host.is_some() && port.is_some() => {}
            Launcher::OpenMpi => {
                let on_one_host = self.get("OMPI_COMM_WORLD_LOCAL_SIZE") == Some(size.to_string());
                if let Some(file) = self.file_of_mpi_job(on_one_host) {
                    return Ok(Meeting::File(
                        host.or_else(|| on_one_host.then(|| "localhost".into())),
                        file,
                    ));
                }
            }
            Launcher::Slurm => {
                let lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"];
                host = host.or_else(|| {
                    Some(first_node(
                        &lists.into_iter().find_map(|name| self.get(name))?,
                    ))
                });
                port = port.or_else(|| self.port_of_slurm_step());
            }
        }
        let has_agent = self
            .get("TORCHELASTIC_USE_AGENT_STORE")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
        Ok(match (host, port) {
            (None, _) => Meeting::Unknown("MASTER_ADDR"),
            (_, None) => Meeting::Unknown("MASTER_PORT"),
            (Some(host), Some(port)) if has_agent => Meeting::Agent(host, port),
            (Some(host), Some(port)) => Meeting::At(host, port),
        })
    }

    /// mpirun says nothing of where rank 0 is. Hosts that share the default key share a home, too.
    fn file_of_mpi_job(&self, on_one_host: bool) -> Option<PathBuf> {
        let own_folder = self
            .get("PMIX_SERVER_TMPDIR")
            .filter(|_| on_one_host)
            .map(PathBuf::from);
        let cache = || {
            self.get("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(PathBuf::from(self.get("HOME")?).join(".cache")))
        };
        let mut job = siphasher::sip::SipHasher13::new();
        job.write(self.get("PMIX_NAMESPACE")?.as_bytes());
        Some(
            own_folder
                .or_else(|| Some(cache()?.join("tensorverbs")))?
                .join(format!("tensorverbs-job-{:016x}", job.finish())),
        )
    }

    /// Jobs that share a node usually have numbers close together, and so get different ports.
    fn port_of_slurm_step(&self) -> Option<u16> {
        let number = |name| self.get(name)?.parse::<u32>().ok().map(u64::from);
        let mixed = number("SLURM_JOB_ID")? * 17 + number("SLURM_STEP_ID").unwrap_or(0);
        Some((SLURM_PORTS.start + mixed % (SLURM_PORTS.end - SLURM_PORTS.start)) as u16)
    }
}

/// The first name in a list such as `rack[2-3]n[07,09],login`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name.push_str(plain);
        let Some((numbers, after)) = after
            .strip_prefix('[')
            .and_then(|open| open.split_once(']'))
        else {
            return name;
        };
        name.extend(numbers.split([',', '-']).next());
        rest = after;
    }
}

impl Placement {
    pub fn from_env() -> Result<Self> {
        Variables(variable).placement()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Placement> {
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            Some(pairs.find(|pair| pair.0 == name)?.1.to_owned())
        };
        Variables(variable).placement()
    }

    fn meeting(variables: &str) -> Meeting {
        read(variables).unwrap().meeting
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_PROCID=5 SLURM_NTASKS=6 MASTER_ADDR=head MASTER_PORT=29500";
        let mpi = format!("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 {slurm}");
        let pod = format!("JOB_COMPLETION_INDEX=2 WORLD_SIZE=3 {mpi}");
        let plain = format!("RANK=1 WORLD_SIZE=2 {pod}");
        for (variables, rank, size) in [(slurm, 5, 6), (&mpi, 3, 4), (&pod, 2, 3), (&plain, 1, 2)] {
            let meeting = Meeting::At("head".into(), 29500);
            assert_eq!(
                read(variables).unwrap(),
                Placement {
                    rank,
                    size,
                    meeting,
                    step: None,
                }
            );
        }
    }

    #[test]
    fn slurms_steps_meet_on_their_first_node_at_ports_of_their_own() {
        let job = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=1000 SLURM_JOB_NODELIST=n[01-09]";
        assert_eq!(meeting(job), Meeting::At("n01".into(), 25000));
        assert_eq!(
            meeting(&format!(
                "{job} SLURM_STEP_ID=3 SLURM_STEP_NODELIST=n[04-05]"
            )),
            Meeting::At("n04".into(), 25003)
        );
        for (list, first) in [
            ("solo", "solo"),
            ("a,b[1-2]", "a"),
            ("gpu-[10,20],x", "gpu-10"),
            ("rack[2-3]n[07,09].ib,login", "rack2n07.ib"),
        ] {
            assert_eq!(first_node(list), first);
        }
    }

    #[test]
    fn mpiruns_ranks_meet_through_its_own_folder_or_else_the_home() {
        let job =
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_SERVER_TMPDIR=/prte HOME=/home";
        let place = |more: &str| match meeting(&format!("{job} {more}")) {
            Meeting::File(host, file) => (host, file),
            other => panic!("{other:?}"),
        };
        let (host, file) = place("PMIX_NAMESPACE=../a OMPI_COMM_WORLD_LOCAL_SIZE=2");
        assert_eq!(
            (host.as_deref(), file.parent()),
            (Some("localhost"), Some("/prte".as_ref()))
        );
        let (host, file) = place("PMIX_NAMESPACE=a OMPI_COMM_WORLD_LOCAL_SIZE=1");
        assert_eq!(
            (host, file.parent()),
            (None, Some("/home/.cache/tensorverbs".as_ref()))
        );
        assert_ne!(place("PMIX_NAMESPACE=b").1, file);
    }

    #[test]
    fn torchruns_port_is_its_agents() {
        let job = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9 TORCHELASTIC_USE_AGENT_STORE";
        assert_eq!(
            meeting(&format!("{job}=True")),
            Meeting::Agent("a".into(), 9)
        );
        assert_eq!(meeting(&format!("{job}=False")), Meeting::At("a".into(), 9));
    }

    #[test]
    fn a_bad_or_missing_variable_is_named() {
        assert_eq!(
            meeting("RANK=0 WORLD_SIZE=2"),
            Meeting::Unknown("MASTER_ADDR")
        );
        assert_eq!(
            meeting("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a"),
            Meeting::Unknown("MASTER_PORT")
        );
        for (variables, start) in [
            ("", "RANK is not set"),
            ("RANK=0 SLURM_NTASKS=2", "WORLD_SIZE is not set"),
            ("SLURM_NTASKS=2", "SLURM_PROCID is not set"),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""),
            ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
            (
                "RANK=2 WORLD_SIZE=2",
                "RANK is \"2\", but must be a number from 0 to 1",
            ),
            (
                "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536",
                "MASTER_PORT is \"65536\"",
            ),
        ] {
            let message = read(variables).unwrap_err().to_string();
            assert!(message.starts_with(start), "{variables}: {message}");
        }
    }
}
