//! usage: pages pool|heap PAGESxBYTES...
//!
//! Reads batches of scattered pages from the KV cache of a second process, over shared memory.
//! `cargo xtask bench pages` runs it beside `xtask/peers/pages.py`, which has the same method.

use std::io::{BufRead, BufReader, Read};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use tensorverbs::tensor_transport::NodeBuilder;
use tensorverbs::{Batch, DType, Descriptor, Layout, Link, Node, Piece, Remote, Tensor};

const CACHE_BYTES: usize = 512 << 20;
const WORD: usize = size_of::<u32>();
const WARM_UPS: usize = 2;
const RUNS: usize = 9;
const OWNER: &str = "owner";

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    match &arguments[..] {
        [role, memory] if role == OWNER => own(memory),
        [memory, batches @ ..] => read(memory, batches),
        [] => read("pool", &["256x32768".into()]),
    }
}

/// A node, and a cache in which each word holds its own index.
fn open(memory: &str) -> Result<(Node, Tensor)> {
    let builder = NodeBuilder::from_env()?.link(Link::Shm);
    let node = builder.bind(Ipv4Addr::LOCALHOST.into()).build()?;
    let layout = Layout::new(DType::U32, [CACHE_BYTES / WORD])?;
    let mut cache = match memory {
        "pool" => node.zeros_of(layout)?,
        "heap" => {
            let words = vec![0u32; layout.element_count()];
            Tensor::from_buffer(node.pool().registry().adopt(words), layout)?
        }
        _ => bail!("usage: pages pool|heap PAGESxBYTES..."),
    };
    for (word, index) in cache.as_mut_slice::<u32>()?.iter_mut().zip(0..) {
        *word = index;
    }
    Ok((node, cache))
}

/// Exports its cache, and makes no further call until the reader has gone.
fn own(memory: &str) -> Result<()> {
    let (node, cache) = open(memory)?;
    let export = node.export(cache)?;
    println!(
        "{}",
        serde_json::to_string(&export.descriptor().to_bytes())?
    );
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

fn read(memory: &str, batches: &[String]) -> Result<()> {
    let mut owner = Command::new(std::env::current_exe()?);
    owner.args([OWNER, memory]).stdin(Stdio::piped());
    let mut owner = owner.stdout(Stdio::piped()).spawn()?;
    let (node, mut cache) = open(memory)?;
    let mut line = String::new();
    BufReader::new(owner.stdout.as_mut().context("it has no output")?).read_line(&mut line)?;
    let descriptor = Descriptor::from_bytes(&serde_json::from_str::<Vec<u8>>(&line)?)?;
    let remote = node.open(&descriptor).wait()?;
    for batch in batches {
        let (count, len) = batch.split_once('x').context("a batch is PAGESxBYTES")?;
        let (count, len, mut times) = (count.parse()?, len.parse()?, [0.0; WARM_UPS + RUNS]);
        for time in &mut times {
            (cache, *time) = read_once(&remote, cache, count, len)?;
        }
        times[WARM_UPS..].sort_by(f64::total_cmp);
        println!("{batch},{:.2}", times[WARM_UPS + RUNS / 2] * 1e6);
    }
    drop(remote);
    ensure!(owner.wait()?.success(), "the owner failed");
    Ok(())
}

/// Gives the cache back, with the seconds from the list of pages to their arrival.
fn read_once(remote: &Remote, cache: Tensor, count: usize, len: usize) -> Result<(Tensor, f64)> {
    let fits = len > 0 && len.is_multiple_of(WORD) && count <= CACHE_BYTES / len;
    ensure!(fits, "a batch is whole words, and fits the cache");
    let [here, there] = [(); 2].map(|()| {
        let mut offsets = Vec::from_iter((0..CACHE_BYTES / len).map(|page| page * len));
        fastrand::shuffle(&mut offsets);
        offsets
    });
    let pages = || here.iter().zip(&there).take(count);

    let start = Instant::now();
    let batch = Batch::new(pages().map(|(&here, &there)| Piece::new(here, there, len)));
    let cache = remote.read(batch, cache).wait()?;
    let seconds = start.elapsed().as_secs_f64();

    let words = cache.as_slice::<u32>()?;
    for (here, there) in pages() {
        let page = words[here / WORD..][..len / WORD].iter();
        let wrong = (page.zip((there / WORD) as u32..)).filter(|&(&word, index)| word != index);
        ensure!(wrong.count() == 0, "the page at {here} is wrong");
    }
    Ok((cache, seconds))
}
