//! All-reduce between two guests, beside Open MPI over UCX. Its rounds differ too much for a verdict.

use std::process::Command;

use anyhow::{Context, Result};

use super::{build, guests};
use crate::bench::peers::mpi_folder;
use crate::{cargo, process};

/// Up to 1 MiB a figure takes 201 runs, which at that size is minutes here.
const SIZES: [usize; 3] = [4 << 10, 64 << 10, 4 << 20];
const CONTENDERS: [(&str, &str); 3] = [
    ("tensorverbs-rdma-pool", "tensorverbs, pool"),
    ("tensorverbs-rdma-heap", "tensorverbs, heap"),
    ("ucx", "Open MPI over UCX"),
];
const SCRIPT: &str = r#"
    rounds=$1 sizes=$2 tensorverbs=$3 launcher=$4 mpirun=$5 mpi=$6
    for round in $(seq "$rounds"); do
        for memory in pool heap; do
            "$tensorverbs" bench allreduce --link rdma --memory $memory --bytes "$sizes" --csv
        done
        "$launcher" "$round" "$mpirun" "$mpi" ucx allreduce ${sizes//,/ }
    done | if ((HOST == 1)); then tee "$RESULTS"; else cat; fi"#;

pub fn on_guests(rounds: usize) -> Result<()> {
    let (mpi, sources) = (mpi_folder()?, cargo::workspace_root().join("xtask"));
    let tensorverbs = build("tensorverbs")?;
    // Not for this machine's own CPU, whose instructions the guests may lack.
    let program = mpi.with_file_name("mpi-bench-for-guests");
    let mut cc = Command::new(mpi.join("bin/mpicc"));
    cc.env("OMPI_CC", "cc").args(["-O3", "-o"]).arg(&program);
    process::run(cc.arg(sources.join("peers/mpi.c")))?;

    let arguments = [
        rounds.to_string().into(),
        SIZES.map(|size| size.to_string()).join(",").into(),
        tensorverbs.into(),
        sources.join("src/bench/rdma/mpirun.sh").into(),
        mpi.join("bin/mpirun").into(),
        program.into(),
    ];
    let rows = guests::run(SCRIPT, &arguments, rounds)?;
    let heads = SIZES.map(|size| format!("{} KiB", size >> 10)).join(" | ");
    println!("| all-reduce, ms | {heads} |\n|---|--:|--:|--:|");
    for (name, title) in CONTENDERS {
        print!("| {title} |");
        for size in SIZES {
            let time = median(&rows, &format!("{name},allreduce,{size},"));
            let time = time.with_context(|| format!("{name} left out {size} bytes"))?;
            print!(" {:.2} |", time / 1000.);
        }
        println!();
    }
    Ok(())
}

/// Of the numbers that follow `start` in the rows.
fn median(rows: &str, start: &str) -> Option<f64> {
    let ends = rows.lines().filter_map(|row| row.strip_prefix(start));
    let mut times = Vec::from_iter(ends.filter_map(|end| end.parse().ok()));
    times.sort_by(f64::total_cmp);
    times.get(times.len() / 2).copied()
}
