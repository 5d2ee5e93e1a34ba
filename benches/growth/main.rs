//! How costs grow with the size of the job. `cargo xtask bench growth` runs every part.

mod idle;
mod in_flight;
mod job;
mod overlap;
mod ranks;
mod regions;

#[path = "../../tests/suite/support/heap.rs"]
#[allow(dead_code, reason = "the tests use more of it")]
mod heap;

use anyhow::{Result, bail};
use tensorverbs::Link;

const LINKS: [Link; 2] = [Link::Shm, Link::Tcp];

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|it| it != "--bench");
    let part = arguments.next();
    let given = arguments
        .map(|it| it.parse())
        .collect::<Result<Vec<_>, _>>()?;
    let sizes = |usual: &[usize]| if given.is_empty() { usual } else { &given }.to_vec();
    let parts = part.as_deref().map_or(
        vec!["regions", "in-flight", "idle", "ranks", "overlap"],
        |part| vec![part],
    );
    for part in parts {
        match part {
            "regions" => regions::table(&sizes(&[10, 1_000, 100_000]))?,
            "in-flight" => in_flight::table(&sizes(&[10_000, 100_000]))?,
            "idle" => idle::table(&sizes(&[0, 1, 1_000]))?,
            "ranks" => ranks::table(&sizes(&[2, 8, 64]))?,
            "overlap" => overlap::table()?,
            ranks::RANK => ranks::rank()?,
            overlap::RANK => overlap::rank()?,
            _ => bail!("usage: growth [regions|in-flight|idle|ranks|overlap] [SIZE...]"),
        }
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
