//! Runs the ranks of a job as child processes, and sees that all of them end.

mod process;
mod relay;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::builder::TypedValueParser;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use self::process::Rank;
pub use self::process::{Ending, Failed};

const MAX_RANKS: u64 = 4096;

/// What the others get after one rank has failed, and when. The first pause lets them say what
/// they saw.
const ESCALATION: [(Duration, Signal); 2] = [
    (Duration::from_secs(1), Signal::TERM),
    (Duration::from_secs(5), Signal::KILL),
];

/// Where the ranks' output goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    /// Straight to this process's.
    Inherited,
    /// There too, a whole line at a time, behind the rank's number.
    Prefixed,
}

enum Event {
    Signal(i32),
    StreamEnded,
}

/// Parses the value of `--ranks`.
pub fn count() -> impl TypedValueParser<Value = usize> {
    crate::options::count_up_to(MAX_RANKS)
}

/// Starts `count` ranks of `command`, and waits for them. The error names the first that failed.
pub fn run(count: usize, output: Output, command: impl Fn() -> Command) -> Result<()> {
    let (_reservation, master) = reserve_port().context("cannot find a free port on loopback")?;
    let (events, inbox) = mpsc::channel();
    watch_signals(events.clone()).context("cannot watch for signals")?;

    let mut ranks = Vec::new();
    for number in 0..count {
        let mut command = command();
        command
            .env("RANK", number.to_string())
            .env("LOCAL_RANK", number.to_string())
            .env("WORLD_SIZE", count.to_string())
            .env("MASTER_ADDR", master.ip().to_string())
            .env("MASTER_PORT", master.port().to_string());
        let rank = Rank::start(number, &mut command, output, &events);
        ranks.push(rank.with_context(|| format!("cannot start {:?}", command.get_program()))?);
    }
    let streams = if output == Output::Prefixed {
        2 * count
    } else {
        0
    };
    supervise(ranks, streams, &inbox)
}

fn supervise(mut ranks: Vec<Rank>, mut streams: usize, inbox: &Receiver<Event>) -> Result<()> {
    let mut failure = None;
    let mut escalation = Vec::<(Instant, Signal)>::new();
    while !ranks.is_empty() || streams > 0 {
        let event = match escalation.first() {
            Some((due, _)) => {
                let pause = due.saturating_duration_since(Instant::now());
                inbox.recv_timeout(pause).ok()
            }
            None => Some(inbox.recv()?),
        };
        let signal = match event {
            Some(Event::StreamEnded) => {
                streams -= 1;
                None
            }
            Some(Event::Signal(SIGCHLD)) => None,
            // Only a process that has left its rank's group can still hold a stream open.
            Some(Event::Signal(_)) if ranks.is_empty() => break,
            Some(Event::Signal(number)) => Signal::from_named_raw(number),
            None => Some(escalation.remove(0).1),
        };
        ranks.retain_mut(|rank| {
            let Some(outcome) = rank.outcome() else {
                signal.inspect(|&signal| rank.signal(signal));
                return true;
            };
            if let (Err(failed), None) = (outcome, &failure) {
                failure = Some(failed.into());
                let now = Instant::now();
                escalation.extend(ESCALATION.map(|(pause, signal)| (now + pause, signal)));
            }
            false
        });
    }
    failure.map_or(Ok(()), Err)
}

fn watch_signals(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    thread::Builder::new().spawn(move || {
        (signals.forever()).try_for_each(|signal| events.send(Event::Signal(signal)))
    })?;
    Ok(())
}

/// Binds a free port without listening. Rank 0 can then listen on it, but the system gives it to
/// nobody who asks for any port.
fn reserve_port() -> io::Result<(OwnedFd, SocketAddr)> {
    let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    let address = rustix::net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}
