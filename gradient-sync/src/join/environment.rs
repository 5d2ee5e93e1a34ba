//! A process's place in its job, as launchers describe it.

use tensor_transport::channel::environment::variable;

use crate::{Error, Result};

/// Ranks travel as 32 bits, and rank 0 keeps a table of them.
pub(super) const MAX_SIZE: usize = 1 << 20;

/// The names of the rank and the size. The two always come from one launcher, because an outer
/// launcher's variables stay set inside an inner one.
const LAUNCHERS: [[&str; 2]; 3] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    /// Where rank 0 waits for the others.
    pub master: Option<(String, u16)>,
}

impl Placement {
    pub fn from_env() -> Result<Self> {
        Self::read(variable)
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let required = |name| variable(name).ok_or(Error::Unset { name });
        let number = |name, least: usize, most: usize| {
            let value = required(name)?;
            let number = value.parse().ok().filter(|n| (least..=most).contains(n));
            number.ok_or_else(|| Error::Setting {
                name,
                value,
                expected: format!("a number from {least} to {most}"),
            })
        };
        let is_used = |names: &[&str; 2]| names.iter().any(|name| variable(name).is_some());
        let [rank, size] = LAUNCHERS.into_iter().find(is_used).unwrap_or(LAUNCHERS[0]);
        required(rank)?;
        let size = number(size, 1, MAX_SIZE)?;
        let rank = number(rank, 0, size - 1)?;
        let mut master = None;
        if size > 1 {
            let host = required("MASTER_ADDR")?;
            master = Some((host, number("MASTER_PORT", 1, 65535)? as u16));
        }
        Ok(Self { rank, size, master })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Placement> {
        Placement::read(|name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            Some(pairs.find(|pair| pair.0 == name)?.1.to_owned())
        })
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_PROCID=5 SLURM_NTASKS=6 MASTER_ADDR=head MASTER_PORT=29500";
        let mpi = format!("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 {slurm}");
        let plain = format!("RANK=1 WORLD_SIZE=2 {mpi}");
        for (variables, rank, size) in [(slurm, 5, 6), (&mpi, 3, 4), (&plain, 1, 2)] {
            let master = Some(("head".to_owned(), 29500));
            assert_eq!(read(variables).unwrap(), Placement { rank, size, master });
        }
    }

    #[test]
    fn a_lone_rank_needs_no_master() {
        assert_eq!(read("RANK=0 WORLD_SIZE=1").unwrap().master, None);
    }

    #[test]
    fn a_bad_or_missing_variable_is_named() {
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
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
            (
                "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a",
                "MASTER_PORT is not set",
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
