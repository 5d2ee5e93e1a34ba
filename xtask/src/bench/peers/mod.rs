//! `cargo xtask bench peers`: shared memory and TCP, beside the other libraries.

mod cases;
mod contenders;
mod table;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use lexopt::prelude::*;

use self::cases::{CASES, Case, FLOOR};
use self::contenders::Field;
pub use self::contenders::mpi_folder;
use self::table::{Table, geometric_mean};

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut rounds, mut filter, mut chart) = (3, String::new(), None);
    while let Some(arg) = args.next()? {
        match arg {
            Long("rounds") => rounds = args.value()?.parse::<NonZeroUsize>()?.get(),
            Long("filter") => filter = args.value()?.string()?,
            Long("chart") => chart = Some(PathBuf::from(args.value()?)),
            other => return Err(other.unexpected().into()),
        }
    }
    let is_wanted = |case: &&Case| case.to_string().contains(&filter);
    let cases = Vec::from_iter(CASES.iter().filter(is_wanted));
    ensure!(
        !cases.is_empty(),
        "no case has {filter:?} in its name, as \"{}\" has \"shm\"",
        CASES[0]
    );

    let field = Field::prepare()?;
    let (mut lines, mut misses) = (Vec::new(), Vec::new());
    for case in cases {
        let table = Table::measure(case, rounds, |contender| field.measure(contender, case))?;
        let ratios = table.ratios();
        let mean = geometric_mean(&ratios);
        println!(
            "\n{table}\ngeometric mean {mean:.2}, target {:.1}",
            case.target
        );
        if mean < case.target || ratios.iter().any(|&ratio| ratio < FLOOR) {
            misses.push(case.to_string());
        }
        lines.push(serde_json::json!([
            case.operation,
            case.setting(),
            case.sizes(),
            ratios
        ]));
    }
    if let Some(file) = chart {
        field.draw(&lines.into(), &file)?;
    }
    ensure!(
        misses.is_empty(),
        "under the target, or under {FLOOR} at some size: {}",
        misses.join("; ")
    );
    println!("\nevery target is met");
    Ok(())
}
