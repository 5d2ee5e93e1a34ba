//! One rank's process, with whatever it starts.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use signal_hook::low_level::signal_name;

use super::{Event, Output, relay};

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

    pub fn number(&self) -> usize {
        self.number
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the whole group has ended.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), signal);
    }

    /// How the rank ended, if it has. It is not reaped, so that its id stays its own.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status =
            match rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.child)), options) {
                Ok(status) => status?,
                Err(errno) => return Some(Err(format!("cannot be waited for: {errno}"))),
            };
        Some(match status.exit_status() {
            Some(0) => Ok(()),
            Some(code) => Err(format!("exited with status {code}")),
            None => {
                let name = status.terminating_signal().and_then(signal_name);
                Err(format!("was ended by {}", name.unwrap_or("a signal")))
            }
        })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        // The rank may have moved to another group. Both calls fail only if it is reaped already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
