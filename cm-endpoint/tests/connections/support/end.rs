//! A connection with a record of its events, and the loop that drives several.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use cm_endpoint::{Connection, Error, Event, Lease, Outcome, Piece, Rights, Transfer};
use mr_registry::Buffer;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Memory, PATIENCE};

#[derive(Default)]
pub struct Seen {
    pub messages: Vec<Vec<u8>>,
    pub finished: Vec<(u64, Outcome)>,
    pub released: Vec<(u64, bool)>,
    pub notices: Vec<u32>,
    pub lent: Vec<(Lease, Vec<u8>)>,
    pub returned: Vec<(u64, bool, Buffer)>,
    pub transferred: Vec<(u64, Outcome, Buffer)>,
}

impl Seen {
    pub fn record(&mut self, event: Event<'_>) {
        match event {
            Event::Message(bytes) => self.messages.push(bytes.to_vec()),
            Event::Finished { token, outcome, .. } => self.finished.push((token, outcome)),
            Event::Released {
                token, succeeded, ..
            } => self.released.push((token, succeeded)),
            Event::Notice(number) => self.notices.push(number),
            Event::Lent { lease, message, .. } => self.lent.push((lease, message.to_vec())),
            Event::Returned {
                token,
                succeeded,
                buffer,
                ..
            } => self.returned.push((token, succeeded, buffer)),
            Event::Transferred {
                token,
                outcome,
                buffer,
                ..
            } => self.transferred.push((token, outcome, buffer)),
            other => panic!("{other:?}"),
        }
    }
}

pub struct End {
    pub connection: Connection,
    pub seen: Seen,
    pub error: Option<Error>,
}

impl End {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            seen: Seen::default(),
            error: None,
        }
    }

    /// Does what there is to do, and says whether it may sleep.
    pub fn turn(&mut self) -> bool {
        self.turn_at(Instant::now())
    }

    pub fn turn_at(&mut self, now: Instant) -> bool {
        if self.error.is_some() {
            return true;
        }
        let (connection, seen) = (&mut self.connection, &mut self.seen);
        let idle = connection
            .service(now, |event| seen.record(event))
            .and_then(|worked| Ok(!worked && connection.arm(|event| seen.record(event))?));
        self.error = idle.as_ref().err().cloned();
        idle.unwrap_or(false)
    }

    /// The lease goes through its wire form. Keep `memory` until the lease or the connection ends.
    pub fn lend(&mut self, token: u64, memory: &Memory, rights: Rights) -> Lease {
        // SAFETY: the tests keep their memory, and look at it only while the peer is at rest.
        let lease = unsafe { self.connection.lend(token, memory.span(), rights) };
        postcard::from_bytes(&postcard::to_stdvec(&lease).unwrap()).unwrap()
    }

    pub fn start(&mut self, transfer: Transfer) -> cm_endpoint::Result<()> {
        // SAFETY: the tests keep their memory, and leave it alone until the transfer has finished.
        unsafe { self.connection.start(transfer) }
    }

    pub fn read_all(&mut self, token: u64, lease: &Lease, into: &Memory) {
        let whole = [Piece::new(0, 0, lease.len())];
        self.start(Transfer::read(token, lease, into.span(), &whole))
            .unwrap();
    }

    pub fn write_all(&mut self, token: u64, lease: &Lease, from: &Memory) {
        let whole = [Piece::new(0, 0, lease.len())];
        self.start(Transfer::write(token, lease, from.span(), &whole))
            .unwrap();
    }
}

impl Deref for End {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for End {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}

/// Returns false if `deadline` came first.
pub fn sleep_on(fds: &[BorrowedFd<'_>], deadline: Instant) -> bool {
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap();
    let mut fds = Vec::from_iter(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    rustix::event::poll(&mut fds, Some(&left)) != Ok(0)
}

/// Drives `ends`, sleeping as an event loop would, until `done`.
#[track_caller]
pub fn until<const N: usize>(mut ends: [&mut End; N], mut done: impl FnMut([&End; N]) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut idle = false;
    while !done(ends.each_ref().map(|end| &**end)) {
        let open = || ends.iter().filter(|end| end.error.is_none());
        let due = open().map(|end| end.next_service()).min();
        let Some(due) = due.filter(|_| Instant::now() < deadline) else {
            let errors = ends.each_ref().map(|end| (&end.error, end.stats()));
            panic!("it never happened: {errors:#?}");
        };
        if idle {
            sleep_on(&Vec::from_iter(open().map(|end| end.as_fd())), due);
        }
        idle = ends.iter_mut().fold(true, |idle, end| end.turn() & idle);
    }
}
