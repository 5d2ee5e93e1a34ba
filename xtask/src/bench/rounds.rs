//! A table whose cells are measured once in each of several rounds.

use anyhow::Result;
use lexopt::prelude::*;

/// Each is a row, a column and milliseconds.
pub type Times = Vec<(String, String, f64)>;

/// Runs `round` as often as `--rounds` says, and prints each cell's median.
pub fn table(
    mut args: lexopt::Parser,
    mut round: impl FnMut(&mut Times) -> Result<()>,
) -> Result<()> {
    let (mut rounds, mut times) = (3, Times::new());
    while let Some(arg) = args.next()? {
        match arg {
            Long("rounds") => rounds = args.value()?.parse()?,
            other => return Err(other.unexpected().into()),
        }
    }
    (0..rounds).try_for_each(|_| round(&mut times))?;
    let rows = distinct(times.iter().map(|it| it.0.as_str()));
    let columns = distinct(times.iter().map(|it| it.1.as_str()));
    println!("\n| ms | {} |", columns.join(" | "));
    println!("|---|{}", "--:|".repeat(columns.len()));
    for row in rows {
        let cells = columns.iter().map(|&column| {
            let own = times.iter().filter(|it| it.0 == row && it.1 == column);
            let mut own = Vec::from_iter(own.map(|it| it.2));
            own.sort_by(f64::total_cmp);
            match own.get(own.len() / 2) {
                Some(time @ ..10.0) => format!("{time:.2}"),
                Some(time) => format!("{time:.0}"),
                None => String::new(),
            }
        });
        println!("| {row} | {} |", Vec::from_iter(cells).join(" | "));
    }
    Ok(())
}

/// In the order in which they first come.
fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|&name| seen.insert(name)).collect()
}

/// Beside the builds, since `/tmp` may be in memory, where a sync costs nothing.
pub fn folder_on_disk() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(
        crate::cargo::checks_folder().with_file_name(""),
    )?)
}
