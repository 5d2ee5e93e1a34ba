//! Copies the ranks' output to this process's own, with a thread for each stream.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use super::Event;
use super::console::{Console, Source};

/// How long the start of a line waits for its end, so that other ranks' output does not break it.
const PATIENCE: Duration = Duration::from_millis(500);
/// A longer one does not wait, so that output with no newline cannot fill the memory.
const LONGEST_LINE: usize = 1 << 20;

pub struct Relays {
    /// For the standard output and the standard error. They are one if those are one file.
    consoles: [Arc<Mutex<Console>>; 2],
    /// Closing the writer tells every thread to finish.
    stop: (Arc<PipeReader>, Option<PipeWriter>),
    events: Sender<Event>,
}

impl Relays {
    pub fn new(events: Sender<Event>) -> io::Result<Self> {
        let file = |fd: BorrowedFd<'_>| rustix::fs::fstat(fd).map(|it| (it.st_dev, it.st_ino));
        let out = Arc::default();
        let err = match file(io::stdout().as_fd()) == file(io::stderr().as_fd()) {
            true => Arc::clone(&out),
            false => Arc::default(),
        };
        let (reader, writer) = io::pipe()?;
        Ok(Self {
            consoles: [out, err],
            stop: (Arc::new(reader), Some(writer)),
            events,
        })
    }

    /// [`Event::StreamEnded`] follows.
    pub fn start(&self, source: Source, from: OwnedFd) -> io::Result<()> {
        let relay = Relay {
            source,
            from,
            console: self.consoles[usize::from(source.is_error)].clone(),
            stop: self.stop.0.clone(),
        };
        let events = self.events.clone();
        thread::Builder::new().spawn(move || {
            match relay.copy() {
                // If our reader has gone, closing the stream passes that on to the rank.
                Ok(()) | Err(Errno::PIPE) => {}
                // Before the stream closes, so that the rank's SIGPIPE is not taken for the cause.
                Err(errno) => events.send(Event::OutputFailed(errno.into()))?,
            }
            drop(relay);
            events.send(Event::StreamEnded)
        })?;
        Ok(())
    }

    /// Ends each stream after what has been written to it, though a daemon may hold it open.
    pub fn finish(&mut self) {
        self.stop.1 = None;
    }
}

struct Relay {
    source: Source,
    from: OwnedFd,
    console: Arc<Mutex<Console>>,
    stop: Arc<PipeReader>,
}

impl Relay {
    fn copy(&self) -> Result<(), Errno> {
        let (mut held, mut due) = (Vec::new(), None::<Instant>);
        loop {
            let is_last = self.wait(due)?;
            self.read_into(&mut held)?;
            if is_last {
                return self.show(&held, true);
            }
            let line = held
                .rsplit(|&byte| byte == b'\n')
                .next()
                .unwrap_or_default();
            let is_late = line.len() == held.len() && due.is_some_and(|it| it <= Instant::now());
            let may_wait = !is_late && line.len() < LONGEST_LINE && !line.contains(&b'\r');
            let ready = held.len() - if may_wait { line.len() } else { 0 };
            self.show(held.drain(..ready).as_slice(), false)?;
            let unchanged = due.filter(|_| ready == 0);
            due = (!held.is_empty()).then(|| unchanged.unwrap_or(Instant::now() + PATIENCE));
        }
    }

    /// Waits for bytes, and says whether none will follow those that are there now.
    fn wait(&self, until: Option<Instant>) -> Result<bool, Errno> {
        let mut fds = [self.from.as_fd(), self.stop.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let left = until.map(|it| it.saturating_duration_since(Instant::now()));
        let left = left.and_then(|it| Timespec::try_from(it).ok());
        retry_on_intr(|| poll(&mut fds, left.as_ref()))?;
        Ok(fds.iter().any(|fd| fd.revents().contains(PollFlags::HUP)))
    }

    /// Takes all that is in the pipe, without waiting.
    fn read_into(&self, held: &mut Vec<u8>) -> Result<(), Errno> {
        let start = held.len();
        held.resize(start + rustix::io::ioctl_fionread(&self.from)? as usize, 0);
        let count = retry_on_intr(|| rustix::io::read(&self.from, &mut held[start..]))?;
        held.truncate(start + count);
        Ok(())
    }

    fn show(&self, bytes: &[u8], is_last: bool) -> Result<(), Errno> {
        let mut console = self.console.lock().expect("no relay panics");
        let mut text = console.render(self.source, bytes);
        if is_last {
            text.extend(console.finish(self.source));
        }
        match self.source.is_error {
            true => write_all(io::stderr(), &text),
            false => write_all(io::stdout(), &text),
        }
    }
}

/// With no buffer, and also where another program has made the stream non-blocking.
fn write_all(to: impl AsFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(&to, bytes)) {
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&to, PollFlags::OUT)], None))?;
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
