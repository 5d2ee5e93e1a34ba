//! Bounces a message between two queue pairs on one device, and prints the round-trip time.
//!
//! Run it with `cargo run -p verbs-core --example ping_pong [DEVICE]`. Between two hosts the steps
//! are the same, but the `QueuePairAddress`es travel over a socket.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use verbs_core::{
    AccessFlags, BufferedQueuePair, Capacity, ConnectParams, Context, GidType, QueuePair,
    RegisteredBuffer,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PORT: u8 = 1;
const ROUNDS: u32 = 100;
const MESSAGE: &[u8] = b"ping";

fn main() -> ExitCode {
    match run(std::env::args().nth(1)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn run(device: Option<String>) -> Result<()> {
    let context = match device {
        Some(name) => Context::open(&name)?,
        None => verbs_core::devices()?[0].open()?,
    };
    let domain = context.create_protection_domain()?;
    let mut left = BufferedQueuePair::new(&domain, Capacity::new(1, 1))?;
    let mut right = BufferedQueuePair::new(&domain, Capacity::new(1, 1))?;
    connect(&context, left.queue_pair(), right.queue_pair())?;

    let mut here = domain.register(MESSAGE.to_vec())?;
    let mut there = domain.register(vec![0; MESSAGE.len()])?;
    let start = Instant::now();
    for _ in 0..ROUNDS {
        (here, there) = transfer(&mut left, here, &mut right, there)?;
        here.fill(0);
        (there, here) = transfer(&mut right, there, &mut left, here)?;
        assert_eq!(&*here, MESSAGE);
    }
    let (name, each) = (context.device().name(), start.elapsed() / ROUNDS);
    println!("{ROUNDS} round trips on {name}, {each:.1?} each");
    Ok(())
}

fn connect(context: &Context, left: &QueuePair, right: &QueuePair) -> Result<()> {
    let gids = context.gid_table(PORT)?;
    let best = gids.iter().max_by_key(|entry| {
        (
            entry.gid_type == GidType::RoceV2,
            entry.gid.to_ip().is_ipv4(),
        )
    });
    let gid_index = best.ok_or("the port has no GID")?.index.try_into()?;
    let left_address = left.new_address(PORT, gid_index)?;
    let right_address = right.new_address(PORT, gid_index)?;
    for (queue_pair, local, remote) in [
        (left, left_address, right_address),
        (right, right_address, left_address),
    ] {
        queue_pair.move_to_init(PORT, 0, AccessFlags::empty())?;
        queue_pair.connect(&ConnectParams::new(PORT, Some(gid_index), local, remote))?;
    }
    Ok(())
}

/// Lends both buffers to the device, and gets them back once the message has crossed.
fn transfer(
    sender: &mut BufferedQueuePair,
    source: RegisteredBuffer,
    receiver: &mut BufferedQueuePair,
    destination: RegisteredBuffer,
) -> Result<(RegisteredBuffer, RegisteredBuffer)> {
    receiver.receive(destination, 0..MESSAGE.len())?;
    sender.send(source, 0..MESSAGE.len(), None)?;
    Ok((take_back(sender)?, take_back(receiver)?))
}

fn take_back(queue_pair: &mut BufferedQueuePair) -> Result<RegisteredBuffer> {
    let deadline = Instant::now() + Duration::from_secs(5);
    let finished = queue_pair.wait(deadline)?.ok_or("timed out")?;
    finished.result?;
    Ok(finished.buffer)
}
