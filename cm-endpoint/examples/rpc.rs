//! A tiny RPC framework with its own socket and its own event loop. The client lends a buffer, and
//! the server reads it, capitalises it and writes it back.
//!
//! `TENSORVERBS_LINK=tcp cargo run -p cm-endpoint --example rpc` picks another link.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Instant;

use cm_endpoint::mr_registry::{Buffer, Pool};
use cm_endpoint::{
    Channel, Config, Connection, Endpoint, Error, Event, Lease, Outcome, Piece, Rights,
};
use rustix::event::{PollFd, PollFlags, Timespec};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let reply = call(Config::from_env()?, b"hello over any link")?;
    println!("{}", String::from_utf8_lossy(reply.as_slice()?));
    Ok(())
}

fn call(config: Config, request: &[u8]) -> Result<Buffer> {
    let (here, there) = UnixStream::pair()?;
    let accepting = Endpoint::new(config.clone())?.accept_over(Channel::given(there)?)?;
    let server = thread::spawn(|| serve(Peer::new(accepting.wait()?)));

    let dialling = Endpoint::new(config)?.dial_over(Channel::given(here)?)?;
    let mut peer = Peer::new(dialling.wait()?);
    println!("{}", peer.connection.reason());
    let mut buffer = Pool::new().alloc(request.len())?;
    buffer.as_mut_slice()?.copy_from_slice(request);
    (peer.connection).lend_buffer(0, buffer, Rights::ReadWrite, b"capitalise")?;
    let reply = peer.buffer()?;
    peer.connection.close();
    // The server's side ends once it has had the goodbye.
    while peer.next().is_ok() {}
    server.join().expect("the server does not panic")?;
    Ok(reply)
}

fn serve(mut peer: Peer) -> Result<()> {
    let pool = Pool::new();
    loop {
        let lease = match peer.next() {
            Ok(Step::Request(lease)) => lease,
            Ok(_) => return Err("expected a request".into()),
            Err(Error::Closed) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let all = [Piece::new(0, 0, lease.len())];
        (peer.connection).read_into(0, &lease, pool.alloc(lease.len())?, &all)?;
        let mut buffer = peer.buffer()?;
        buffer.as_mut_slice()?.make_ascii_uppercase();
        peer.connection.write_from(0, &lease, buffer, &all)?;
        peer.buffer()?;
        peer.connection.release(&lease, true);
    }
}

enum Step {
    Request(Lease),
    Done(Buffer),
    Failed,
}

struct Peer {
    connection: Connection,
    steps: VecDeque<Step>,
}

impl Peer {
    fn new(connection: Connection) -> Self {
        let steps = VecDeque::new();
        Self { connection, steps }
    }

    fn buffer(&mut self) -> Result<Buffer> {
        match self.next()? {
            Step::Done(buffer) => Ok(buffer),
            _ => Err("the transfer failed".into()),
        }
    }

    /// The event loop. A real one would watch other descriptors too.
    fn next(&mut self) -> cm_endpoint::Result<Step> {
        let Self { connection, steps } = self;
        loop {
            if let Some(step) = steps.pop_front() {
                return Ok(step);
            }
            let mut note = |event: Event<'_>| steps.push_back(step_for(event));
            if !connection.service(Instant::now(), &mut note)? && connection.arm(&mut note)? {
                let left = connection.next_service() - Instant::now();
                let mut fds = [PollFd::new(connection, PollFlags::IN)];
                // Waking early, as on a signal, does no harm.
                _ = rustix::event::poll(&mut fds, Timespec::try_from(left).ok().as_ref());
            }
        }
    }
}

fn step_for(event: Event<'_>) -> Step {
    match event {
        Event::Lent {
            lease,
            message: b"capitalise",
            ..
        } => Step::Request(lease),
        Event::Transferred {
            outcome: Outcome::Done,
            buffer,
            ..
        }
        | Event::Returned {
            succeeded: true,
            buffer,
            ..
        } => Step::Done(buffer),
        _ => Step::Failed,
    }
}

#[test]
fn the_reply_is_capitalised() {
    for link in [cm_endpoint::Link::Shm, cm_endpoint::Link::Tcp] {
        let config = Config::new(cm_endpoint::Secret::new("a test")).link(link);
        assert_eq!(call(config, b"abc").unwrap().as_slice().unwrap(), b"ABC");
    }
}
