//! One rank's process, with whatever it starts.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use signal_hook::low_level::signal_name;

use super::{Event, Output, relay};

/// A rank that did not exit with status 0.
#[derive(Debug, thiserror::Error)]
#[error("rank {rank} {how}")]
pub struct Failed {
    pub rank: usize,
    pub how: Ending,
}

#[derive(Debug, thiserror::Error)]
pub enum Ending {
    #[error("exited with status {0}")]
    Status(i32),
    #[error("was ended by {}", .0.unwrap_or("a signal"))]
    Signal(Option<&'static str>),
    #[error("cannot be waited for: {0}")]
    Unknown(Errno),
}

/// The leader of a process group of its own, which is killed when this is dropped.
pub struct Rank {
    number: usize,
    child: Child,
}

impl Rank {
    pub(super) fn start(
        number: usize,
        command: &mut Command,
        output: Output,
        events: &Sender<Event>,
    ) -> io::Result<Self> {
        // In its own group, a rank gets a Ctrl-C once, from here, and not also from the terminal.
        command.process_group(0).stdin(Stdio::null());
        if output == Output::Prefixed {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let die_with_launcher = || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                Signal::KILL,
            ))?)
        };
        // SAFETY: the closure makes one system call and does not allocate.
        let child = unsafe { command.pre_exec(die_with_launcher) }.spawn()?;
        let mut rank = Self { number, child };
        if let Some((out, err)) = rank.child.stdout.take().zip(rank.child.stderr.take()) {
            relay::start(number, out, io::stdout(), events.clone())?;
            relay::start(number, err, io::stderr(), events.clone())?;
        }
        Ok(rank)
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the whole group has ended.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), signal);
    }

    /// How the rank ended, if it has. It is not reaped, so that its id stays its own.
    pub fn outcome(&self) -> Option<Result<(), Failed>> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let how = match waitid(WaitId::Pid(Pid::from_child(&self.child)), options).transpose()? {
            Ok(status) => match status.exit_status() {
                Some(0) => return Some(Ok(())),
                Some(code) => Ending::Status(code),
                None => Ending::Signal(status.terminating_signal().and_then(signal_name)),
            },
            Err(errno) => Ending::Unknown(errno),
        };
        let rank = self.number;
        Some(Err(Failed { rank, how }))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        // The rank may have moved to another group. Both calls fail only if it is reaped already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
