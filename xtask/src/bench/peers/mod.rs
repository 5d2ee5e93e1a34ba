//! `cargo xtask bench peers`: shared memory and TCP, beside the other libraries.

mod cases;
mod contenders;
mod plan;
mod report;
mod times;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use lexopt::prelude::*;

use self::contenders::Field;
pub use self::contenders::{isolated, mpi_folder};
use self::times::Times;
pub use self::times::median;

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut rounds, mut filter, mut chart, mut is_detailed) = (3, String::new(), None, false);
    let mut cases = cases::all();
    while let Some(arg) = args.next()? {
        match arg {
            Long("rounds") => rounds = args.value()?.parse::<NonZeroUsize>()?.get(),
            Long("filter") => filter = args.value()?.string()?,
            Long("sizes") => {
                let sizes = args.value()?.parse_with(super::sizes)?;
                cases.iter_mut().for_each(|case| case.set_sizes(&sizes));
            }
            Long("detail") => is_detailed = true,
            Long("chart") => chart = Some(PathBuf::from(args.value()?)),
            other => return Err(other.unexpected().into()),
        }
    }
    let example = cases[0].to_string();
    cases.retain(|case| case.to_string().contains(&filter));
    ensure!(
        !cases.is_empty(),
        "no case has {filter:?} in its name, as {example:?} has \"shm\""
    );

    let (field, jobs) = (Field::prepare()?, plan::jobs(&cases, is_detailed));
    let mut times = Times::default();
    for round in 1..=rounds {
        let start = Instant::now();
        for job in &jobs {
            field.measure(job, &mut times)?;
        }
        eprintln!("round {round} of {rounds} took {:.0?}", start.elapsed());
    }
    report::print_times(&cases, &times, is_detailed);
    let misses = report::print_verdicts(&cases, &times);
    if let Some(file) = chart {
        field.draw(&report::chart_lines(&cases, &times), &file)?;
    }
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    println!("\nevery target is met");
    Ok(())
}
