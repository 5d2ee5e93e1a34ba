//! `cargo xtask bench torch`: each call of `torch.distributed`, beside Gloo.

use anyhow::Result;
use lexopt::prelude::*;

use crate::process;
use crate::python::{Python, USUAL_TORCH};

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut release, mut ranks) = (USUAL_TORCH.to_owned(), 2usize);
    while let Some(arg) = args.next()? {
        match arg {
            Long("torch") => release = args.value()?.string()?,
            Long("ranks") => ranks = args.value()?.parse()?,
            other => return Err(other.unexpected().into()),
        }
    }
    process::run(&mut Python::with_wheel(&release)?.command(&format!(
        "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks} \
         xtask/src/bench/torch_calls.py"
    )))
}
