//! One rank of our side of `cargo xtask bench recovery`. It prints lines of `ROW|MILLISECONDS`, as
//! `xtask/peers/recovery.py` does.

use std::fs;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use rustix::process::{Signal, getpid, kill_process};
use tensorverbs::{AdamW, Group, ParameterServer};

const WARM_UPS: usize = 3;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match &arguments[..] {
        [count, len, victim, killed] => run(count.parse()?, len.parse()?, victim.parse()?, killed),
        [only] if only == "--bench" => Ok(()),
        _ => bail!("usage: recovery COUNT LENGTH VICTIM FILE"),
    }
}

fn run(count: usize, len: usize, victim: usize, killed: &str) -> Result<()> {
    let (group, values) = (tensorverbs::join_from_env()?, vec![1.0; len]);
    let build = |is_elastic| {
        let builder = ParameterServer::builder(&group).optimizer(AdamW::new(1e-3));
        let builder = (0..count).fold(builder, |it, index| {
            it.parameter(index.to_string(), &values[..])
        });
        builder.elastic(is_elastic).build()
    };
    let (mut plain, mut server) = (build(false)?, build(true)?);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..WARM_UPS + if count * len > 1_000_000 { 11 } else { 201 } {
        times[0].push(time_step(&group, &mut plain)?);
        times[1].push(time_step(&group, &mut server)?);
    }
    drop(plain);
    for (row, times) in ["plain step", "elastic step"].into_iter().zip(&mut times) {
        let times = &mut times[WARM_UPS..];
        times.sort_by(f64::total_cmp);
        println!("{row}|{}", times[times.len() / 2]);
    }

    backward(&mut server)?;
    let before = server.weights()?.get("0")?[0];
    group.retrying(Group::barrier)?;
    if group.rank() == victim {
        fs::write(killed, now()?.to_string())?;
        kill_process(getpid(), Signal::KILL)?;
        std::thread::park();
    }
    server.step()?;
    let time = now()? - fs::read_to_string(killed)?.parse::<f64>()?;
    ensure!(
        server.weights()?.get("0")?[0] < before,
        "the step did nothing"
    );
    println!("recovery|{}", time * 1e3);
    Ok(server.group().barrier()?)
}

fn now() -> Result<f64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64())
}

fn backward(server: &mut ParameterServer) -> Result<()> {
    let (weights, mut gradients) = server.split()?;
    for name in weights.names() {
        gradients.get_mut(name)?.fill(1.0);
    }
    Ok(())
}

fn time_step(group: &Group, server: &mut ParameterServer) -> Result<f64> {
    backward(server)?;
    group.barrier()?;
    let start = Instant::now();
    server.step()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
