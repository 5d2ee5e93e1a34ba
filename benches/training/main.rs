//! One rank of our side of `cargo xtask bench parameters`, `checkpoint` and `candle`. Rank 0 prints
//! lines of `ROW|COLUMN|MILLISECONDS`, as `xtask/peers/training.py` does.

#[cfg(feature = "candle")]
mod candle;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use tensorverbs::{AdamW, Group, ParameterServer, ReduceOp};

/// Each is a number of parameters, and the elements of each.
const SMALL_MODELS: [(usize, usize); 3] = [(1, 2_500_000), (10_000, 250), (10_000, 10)];
const SAVED_MODELS: [(usize, usize); 2] = [(100, 256_000), (1_000, 250)];

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let join = tensorverbs::join_from_env;
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["parameters", _] => parameters(&join()?),
        ["checkpoint", folder] => checkpoint(&join()?, Path::new(folder)),
        #[cfg(feature = "candle")]
        ["candle", _] => candle::steps(&join()?),
        ["--bench"] => Ok(()),
        _ => bail!("usage: training parameters|checkpoint|candle FOLDER"),
    }
}

/// Does `work` on every rank, and gives the slowest one's milliseconds.
fn time<T>(group: &Group, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    group.barrier()?;
    let start = Instant::now();
    let value = work()?;
    let mut time = [start.elapsed().as_secs_f64() * 1e3];
    group.all_reduce(&mut time, ReduceOp::Max)?;
    Ok((value, time[0]))
}

/// Prints the median of so many runs.
fn report(
    group: &Group,
    cell: &str,
    runs: usize,
    run: impl FnMut(usize) -> Result<f64>,
) -> Result<()> {
    let mut times = Result::<Vec<_>>::from_iter((0..runs).map(run))?;
    times.sort_by(f64::total_cmp);
    if group.rank() == 0 {
        println!("{cell}|{}", times[runs / 2]);
    }
    Ok(())
}

fn build(group: &Group, count: usize, values: &[f32]) -> Result<ParameterServer> {
    let builder = (0..count).fold(ParameterServer::builder(group), |builder, index| {
        builder.parameter(index.to_string(), values)
    });
    Ok(builder.optimizer(AdamW::new(1e-3)).build()?)
}

fn step(group: &Group, server: &mut ParameterServer) -> Result<f64> {
    let (weights, mut gradients) = server.split()?;
    let before = weights.get("0")?[0];
    for name in weights.names() {
        gradients.get_mut(name)?.fill(1.0 + group.rank() as f32);
    }
    let (_, time) = time(group, || Ok(server.step()?))?;
    ensure!(
        server.weights()?.get("0")?[0] < before,
        "the step did nothing"
    );
    Ok(time)
}

fn parameters(group: &Group) -> Result<()> {
    for (count, len) in SMALL_MODELS {
        let values = vec![1.0; len];
        let cell = |what| format!("{what}, {count} × {len}|tensorverbs");
        let mut server = build(group, count, &values)?;
        report(group, &cell("step"), 11, |_| step(group, &mut server))?;
        report(group, &cell("build"), 3, |_| {
            Ok(time(group, || build(group, count, &values))?.1)
        })?;
    }
    Ok(())
}

fn checkpoint(group: &Group, folder: &Path) -> Result<()> {
    for (count, len) in SAVED_MODELS {
        let cell = |what| format!("{what}, {count} × {len}|tensorverbs");
        let path = |run| folder.join(format!("{count}-{run}"));
        let mut server = build(group, count, &vec![1.0; len])?;
        step(group, &mut server)?;
        let saved = server.weights()?.get("0")?.to_vec();
        report(group, &cell("save"), 3, |run| {
            Ok(time(group, || Ok(server.save(path(run))?))?.1)
        })?;
        report(group, &cell("load"), 3, |run| {
            step(group, &mut server)?;
            let ((), time) = time(group, || Ok(server.load(path(run))?))?;
            ensure!(
                server.weights()?.get("0")? == saved,
                "other weights came back"
            );
            Ok(time)
        })?;
    }
    Ok(())
}
