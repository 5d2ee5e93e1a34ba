//! Starts the `beside_perftest` example, on two guests or as one of two real hosts.

use std::process::Command;

use anyhow::Result;

use super::{MASTER_PORT, build, guests};
use crate::{packages, process};

const EXAMPLE: &str = "beside_perftest";
/// A few seconds' worth on Soft-RoCE.
const MIB_ON_GUESTS: usize = 32;
/// A third of a second at 400 Gb/s, and 14 seconds at 10.
const MIB_ON_HARDWARE: usize = 16 * 1024;

pub fn on_guests(rounds: usize) -> Result<()> {
    packages::require(&[packages::PERFTEST])?;
    let example = build(EXAMPLE)?;
    let arguments = [MIB_ON_GUESTS, rounds].map(|number| number.to_string().into());
    let arguments = [&[example.into()], &arguments[..]].concat();
    guests::run(r#""$@""#, &arguments, rounds).map(drop)
}

/// `server` is the name or address of rank 0's host.
pub fn on_this_host(server: &str, rank: u8, device: &str, rounds: usize) -> Result<()> {
    packages::require(&[packages::RDMA, packages::PERFTEST])?;
    let mut example = Command::new(build(EXAMPLE)?);
    example
        .args([MIB_ON_HARDWARE, rounds].map(|number| number.to_string()))
        .env("RANK", rank.to_string())
        .env("WORLD_SIZE", "2")
        .env("MASTER_ADDR", server)
        .env("TENSORVERBS_NICS", device);
    if std::env::var_os("MASTER_PORT").is_none() {
        example.env("MASTER_PORT", MASTER_PORT);
    }
    process::run(&mut example)
}
