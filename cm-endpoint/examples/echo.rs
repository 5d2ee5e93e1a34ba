//! An echo server and its client, connected by rdma_cm. It needs an RDMA device.
//!
//! `cargo run -p cm-endpoint --example echo [IP]` runs both on the device that has that address. On
//! RoCE it can find one itself. Between two hosts, one would `serve` and the other `call`.

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use cm_endpoint::cm::{CmId, CmListener, ConnectOptions};
use cm_endpoint::verbs_core::{self, BufferedQueuePair, Capacity, Context, Opcode};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LINES: [&str; 3] = ["hello", "over", "rdma_cm"];
const LONGEST: usize = 64;

fn main() -> ExitCode {
    match address().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn address() -> Result<IpAddr> {
    if let Some(address) = std::env::args().nth(1) {
        return Ok(address.parse()?);
    }
    let gids = verbs_core::devices()?[0].open()?.gid_table(1)?;
    let found = gids.iter().map(|it| it.gid.to_ip()).find(IpAddr::is_ipv4);
    Ok(found.ok_or("give an IP address of the RDMA device as the argument")?)
}

fn run(ip: IpAddr) -> Result<()> {
    let listener = CmListener::bind((ip, 0).into())?;
    let address = listener.local_address();
    let server = std::thread::spawn(|| serve(listener));
    call(address)?;
    server.join().expect("the server does not panic")
}

fn serve(mut listener: CmListener) -> Result<()> {
    let mut id = listener.next_request(soon())?.ok_or("nobody called")?.id;
    let mut queue = prepare(&mut id)?;
    id.accept(queue.queue_pair(), &ConnectOptions::new(&[]), soon())?;
    for _ in LINES {
        let line = receive(&mut queue)?;
        send(&mut queue, line)?;
    }
    // Hanging up first would flush the last echo, so wait until the client does.
    id.next_event(soon())?;
    Ok(id.disconnect(queue.queue_pair(), soon())?)
}

fn call(server: SocketAddr) -> Result<()> {
    let mut id = CmId::new()?;
    id.resolve(None, server, soon())?;
    let mut queue = prepare(&mut id)?;
    id.connect(queue.queue_pair(), &ConnectOptions::new(&[]), soon())?;
    for line in LINES {
        send(&mut queue, line.into())?;
        assert_eq!(receive(&mut queue)?, line.as_bytes());
        println!("{server} echoed {line:?}");
    }
    Ok(id.disconnect(queue.queue_pair(), soon())?)
}

/// Makes a queue pair on the id's device. A message needs a receive before it comes.
fn prepare(id: &mut CmId) -> Result<BufferedQueuePair> {
    let device = id.device().ok_or("the address is on no RDMA device")?;
    let domain = Context::open(&device.name)?.create_protection_domain()?;
    let depth = LINES.len() as u32;
    let mut queue = BufferedQueuePair::new(&domain, Capacity::new(depth, depth))?;
    id.prepare(queue.queue_pair())?;
    for _ in LINES {
        queue.receive(domain.register(vec![0; LONGEST])?, 0..LONGEST)?;
    }
    Ok(queue)
}

/// Registering is slow, so a busy program would use its buffers again.
fn send(queue: &mut BufferedQueuePair, line: Vec<u8>) -> Result<()> {
    let len = line.len();
    let buffer = queue.queue_pair().protection_domain().register(line)?;
    queue.send(buffer, 0..len, None)?;
    Ok(())
}

/// Sends finish on the same queue, and are passed over.
fn receive(queue: &mut BufferedQueuePair) -> Result<Vec<u8>> {
    loop {
        let finished = queue.wait(soon())?.ok_or("timed out")?;
        let completed = finished.result?;
        if completed.opcode == Opcode::Receive {
            return Ok(finished.buffer[..completed.byte_len as usize].to_vec());
        }
    }
}

fn soon() -> Instant {
    Instant::now() + Duration::from_secs(20)
}

#[test]
#[ignore = "needs an RDMA device"]
fn every_line_comes_back_over_rdma() -> Result<()> {
    run(std::env::var("TENSORVERBS_TEST_HOST")?.parse()?)
}
