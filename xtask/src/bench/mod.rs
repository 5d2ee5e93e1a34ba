//! `cargo xtask bench`: the figures of `docs/performance.md`.

mod growth;
mod peers;
mod rdma;
mod torch;

use anyhow::Result;
use lexopt::prelude::*;

type Part = (&'static str, fn(lexopt::Parser) -> Result<()>);

const PARTS: &[Part] = &[
    ("peers", peers::main),
    ("rdma", rdma::main),
    ("torch", torch::main),
    ("growth", growth::main),
];

/// Runs the part that is named, or else every part, also after one has failed.
pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let name = match args.next()? {
        Some(Value(name)) => name.string()?,
        Some(other) => return Err(other.unexpected().into()),
        None => {
            let outcomes = Vec::from_iter(PARTS.iter().map(|(name, run)| {
                println!("\n== {name} ==");
                run(lexopt::Parser::from_args([""; 0])).inspect_err(|error| println!("{error:#}"))
            }));
            return outcomes.into_iter().collect();
        }
    };
    match PARTS.iter().find(|part| part.0 == name) {
        Some((_, run)) => run(args),
        None => Err(lexopt::Error::from(format!("there is no benchmark `{name}`")).into()),
    }
}
