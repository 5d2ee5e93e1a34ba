//! The signals that the launcher takes on behalf of its ranks.

use std::mem::MaybeUninit;
use std::sync::mpsc::Sender;
use std::{io, ptr, thread};

use signal_hook::consts::{
    SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};
use signal_hook::iterator::Signals;

use super::Event;

pub fn watch(events: Sender<Event>) -> io::Result<()> {
    let passed_on = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2];
    // What nohup or a shell has set to be ignored stays so, and the ranks inherit that.
    let passed_on = passed_on.into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = Signals::new(passed_on.chain([SIGCHLD, SIGCONT]))?;
    thread::Builder::new().spawn(move || {
        (signals.forever()).try_for_each(|signal| events.send(Event::Signal(signal)))
    })?;
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, the call only writes the present one, and zeros are a valid one.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
