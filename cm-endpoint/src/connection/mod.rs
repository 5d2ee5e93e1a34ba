//! One interface over every link.

mod by_value;
mod custody;
mod event;
mod exchange;
mod liveness;
mod staging;
mod stranded;
mod wiring;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

pub use self::by_value::Refused;
pub use self::event::{ConnectionStats, Event};
use self::exchange::{Exchange, Handler};
use self::liveness::Liveness;
use self::wiring::{FromSocket, Inbound, Wires};
use crate::fork::Withheld;
use crate::frame::{Header, Kind};
use crate::link::DirectLink;
use crate::link::rdma::Bootstrap;
use crate::link::socket::{self, Reader, Writer};
use crate::standing::Claim;
use crate::{
    Error, Lease, Link, Mapping, PeerInfo, Purpose, Registration, Result, Rights, Span, Straggler,
    Transfer,
};

/// An authenticated connection to one peer, over shared memory, RDMA or TCP.
///
/// It has no thread and never blocks. Call [`progress`](Self::progress) to spin. To sleep, call
/// [`arm`](Self::arm), wait until the descriptor is readable or
/// [`next_service`](Self::next_service) comes, and call [`service`](Self::service).
///
/// [`lend_buffer`](Self::lend_buffer), [`read_into`](Self::read_into) and
/// [`write_from`](Self::write_from) take their memory by value and give it back in an [`Event`].
/// [`lend`](Self::lend) and [`start`](Self::start) do the same work on any memory, and are `unsafe`.
///
/// Once `progress`, `arm` or `service` returns an error the connection is over: every transfer has
/// stopped, every lease is revoked, and no further event comes.
///
/// A forked child does not get the connection's sockets, and can only drop it.
pub struct Connection {
    exchange: Exchange,
    wires: Wires,
    reader: Reader,
    /// For the socket and the link's descriptor.
    withheld: Vec<Withheld>,
    liveness: Liveness,
    heard: bool,
    epoll: OwnedFd,
    watching_for_room: bool,
    /// Stays set if a handler unwinds, which leaves frames and completions half dealt with.
    is_in_step: bool,
    failure: Option<Error>,
    straggler: Option<Straggler>,
    peer: PeerInfo,
    link: Link,
    reason: String,
    claim: Option<Claim>,
    /// Kept so that it can still acknowledge the peer's last set-up message.
    bootstrap: Option<Box<Bootstrap>>,
}

/// What set-up hands over.
pub(crate) struct Parts {
    pub socket: Option<OwnedFd>,
    pub bootstrap: Option<Box<Bootstrap>>,
    pub direct: Option<Box<dyn DirectLink>>,
    pub link: Link,
    pub reason: String,
    pub peer: PeerInfo,
    /// This end's peer timeout, and the peer's.
    pub timeouts: [Duration; 2],
    pub claim: Claim,
}

impl Connection {
    pub(crate) fn new(parts: Parts) -> Result<Self> {
        let Parts {
            socket,
            bootstrap,
            direct,
            link,
            reason,
            peer,
            timeouts: [own, peers],
            claim,
        } = parts;
        stranded::sweep();
        let (reader, writer) = socket.map(socket::split).unwrap_or_default();
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(Error::system("make an epoll set"))?;
        let mut withheld = Vec::new();
        for fd in reader
            .fd()
            .into_iter()
            .chain(direct.as_ref().map(|link| link.fd()))
        {
            epoll::add(&epoll, fd, EventData::new_u64(0), EventFlags::IN)
                .map_err(Error::system("watch a connection"))?;
            // SAFETY: it is dropped first, both on an early return from here and in `fail`, which
            // every end of the connection goes through.
            withheld.push(unsafe { Withheld::new(fd) });
        }
        Ok(Self {
            exchange: Exchange::new(direct.as_ref().map(|link| link.board())),
            wires: Wires {
                link: direct,
                writer,
            },
            reader,
            withheld,
            liveness: Liveness::new(own, peers, Instant::now()),
            heard: false,
            epoll,
            watching_for_room: false,
            is_in_step: false,
            failure: None,
            straggler: None,
            peer,
            link,
            reason,
            claim: Some(claim),
            bootstrap,
        })
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &PeerInfo {
        &self.peer
    }

    /// The link in use.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Why this link was chosen, with the reason for each one passed over.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// What has been done so far.
    pub fn stats(&self) -> ConnectionStats {
        let mut counters = self.exchange.counters;
        counters.leases = self.exchange.loans.count() as u64;
        if let Some(link) = &self.wires.link {
            link.count(&mut counters);
        }
        counters
    }

    /// The longest message that is best sent rather than lent. At least
    /// [`MESSAGE_LIMIT`](crate::MESSAGE_LIMIT).
    pub fn message_limit(&self) -> usize {
        let link = self.wires.link.as_ref();
        link.map_or(socket::MAX_BODY, |link| link.max_body())
    }

    /// Sends `head` and `payload` as one message. If the link has no room the message is copied
    /// and waits its turn, so the caller bounds how many it sends ahead.
    ///
    /// # Errors
    /// [`Error::MessageTooLong`] above [`message_limit`](Self::message_limit).
    pub fn send(&mut self, head: &[u8], payload: &[u8]) -> Result<()> {
        let len = head.len() + payload.len();
        self.check_message(len, self.message_limit())?;
        self.exchange.counters.messages_sent += 1;
        self.exchange.counters.message_bytes += len as u64;
        self.exchange.send(
            &mut self.wires,
            Header::new(Kind::Message, 0, 0, len),
            [head, payload],
        );
        Ok(())
    }

    /// Whether every message and release is on its way, and needs no more progress at this end.
    pub fn is_flushed(&self) -> bool {
        self.is_flushed_to(self.flush_mark())
    }

    /// Stands for all the messages and releases so far.
    pub fn flush_mark(&self) -> u64 {
        self.exchange.control_frames
    }

    /// Like [`is_flushed`](Self::is_flushed), for what came before a
    /// [mark](Self::flush_mark). Later traffic does not delay it.
    pub fn is_flushed_to(&self, mark: u64) -> bool {
        self.exchange.handed_over() >= mark + self.wires.held_control_frames()
    }

    /// Whether a transfer of either end has work left here.
    pub fn is_transferring(&self) -> bool {
        let link = self.wires.link.as_ref();
        self.exchange.is_transferring() || link.is_some_and(|link| link.is_transferring())
    }

    /// Whether [`registration`](Self::registration) would give one.
    pub fn is_slow_to_register(&self, span: &Span, purpose: Purpose) -> bool {
        let link = self.wires.link.as_ref();
        link.is_some_and(|link| link.is_slow_to_register(span, purpose))
    }

    /// The registration that `purpose` needs, if it would hold up [`lend`](Self::lend) or
    /// [`start`](Self::start) for long. They otherwise make it themselves.
    ///
    /// # Safety
    /// `span` is fit for the purpose, as those calls require, until the registration has run.
    pub unsafe fn registration(&mut self, span: &Span, purpose: Purpose) -> Option<Registration> {
        let link = self.wires.link.as_mut()?;
        (link.is_slow_to_register(span, purpose)).then(|| link.registration(span, purpose))?
    }

    /// Lets the peer at `span`. Send it the lease; `token` comes back in [`Event::Released`].
    ///
    /// # Safety
    /// Until the lease ends, `span` is valid and initialised, and writable unless `rights` is
    /// [`Rights::Read`]. Nothing else writes bytes that the peer may read or touches bytes that it
    /// may write. It ends on release, on [`revoke`](Self::revoke) and with the connection, except
    /// as [`Rights::ReadWrite`] and [`Straggler`] say.
    pub unsafe fn lend(&mut self, token: u64, span: Span, rights: Rights) -> Lease {
        self.exchange
            .lend(&mut self.wires, token, span, rights, false)
    }

    /// Ends one of this end's leases early. The peer's reads of it fail from now on, and the peer
    /// still releases it.
    pub fn revoke(&mut self, lease: &Lease) {
        if self.exchange.revoke(lease.id()) {
            self.wires.writer.detach();
        }
    }

    /// Gives a peer's lease back. Its mapping must be out of use, and the transfers that
    /// [`start`](Self::start) began must have finished. Those that own their buffer are waited for.
    pub fn release(&mut self, lease: &Lease, succeeded: bool) {
        if let Some(header) = self.exchange.custody.release(lease, succeeded) {
            self.exchange.send(&mut self.wires, header, [&[], &[]]);
        }
    }

    /// Maps a peer's lease into this process, if the link can.
    pub fn map(&mut self, lease: &Lease) -> Option<Mapping> {
        self.wires.link.as_mut()?.map(lease)
    }

    /// Whether this end's devices can copy straight to and from the peer's pool, and the reverse.
    pub fn shares_memory(&self) -> bool {
        self.link == Link::Shm
    }

    /// Starts a transfer, which ends with one [`Event::Finished`] or with the connection.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] or [`Error::ReadOnly`] if the lease does not allow it.
    ///
    /// # Safety
    /// Until then the transfer's whole local span is valid and initialised, and writable for a
    /// read. Nothing else writes its pieces, and for a read nothing else reads them. Its lease has
    /// not been released.
    pub unsafe fn start(&mut self, transfer: Transfer) -> Result<()> {
        self.check_open()?;
        transfer.check()?;
        // SAFETY: the same contract.
        unsafe { self.start_checked(transfer) };
        Ok(())
    }

    /// # Safety
    /// As for `start`. The connection is open, and the transfer has passed its check.
    unsafe fn start_checked(&mut self, transfer: Transfer) {
        self.exchange.dispatch(&mut self.wires, transfer);
    }

    /// Stops the transfers with this token. Each still ends with its [`Event::Finished`], which
    /// does not depend on the peer's process.
    pub fn cancel(&mut self, token: u64) {
        self.exchange.cancel(token);
        self.wires.writer.detach();
        if let Some(link) = &mut self.wires.link {
            link.cancel(token);
        }
    }

    /// Says goodbye after all that has been sent. Keep making progress until the peer's side ends,
    /// which shows that it has had everything.
    pub fn close(&mut self) {
        let goodbye = Header::new(Kind::Goodbye, 0, 0, 0);
        self.exchange.send(&mut self.wires, goodbye, [&[], &[]]);
    }

    /// Ends the connection now. Unless this returns a straggler, no lent memory is in use.
    pub fn abandon(mut self) -> Option<Straggler> {
        self.fail(Error::Closed);
        self.straggler.take()
    }

    /// Does a bounded piece of work on the link, and says whether there was any. On shared memory
    /// and RDMA it makes no system call while the peer is awake.
    ///
    /// # Errors
    /// Why the connection has ended.
    pub fn progress(&mut self, mut handler: impl FnMut(Event<'_>)) -> Result<bool> {
        self.check_open()?;
        self.step(self.wires.uses_socket(), &mut handler)
            .map_err(|error| self.fail(error))
    }

    /// Like [`progress`](Self::progress), and also clears the descriptor, sends heartbeats and
    /// notices a dead peer.
    ///
    /// # Errors
    /// Why the connection has ended.
    pub fn service(&mut self, now: Instant, mut handler: impl FnMut(Event<'_>)) -> Result<bool> {
        self.check_open()?;
        self.run_timers(now, &mut handler).map_err(|error| {
            let error = match error {
                Error::Lost(_) => self.last_words(&mut handler).unwrap_or(error),
                _ => error,
            };
            self.fail(error)
        })
    }

    /// When [`service`](Self::service) is due even if the descriptor stays quiet.
    pub fn next_service(&self) -> Instant {
        let beat = self.liveness.next_beat();
        self.wires
            .link
            .as_ref()
            .and_then(|link| link.next_service())
            .map_or(beat, |due| due.min(beat))
    }

    /// Prepares to sleep on the descriptor, and makes progress one last time. Sleep only if it
    /// returns true, and call it again after any call that sends, lends, maps or starts.
    ///
    /// # Errors
    /// Why the connection has ended.
    pub fn arm(&mut self, handler: impl FnMut(Event<'_>)) -> Result<bool> {
        let wants_room = self.exchange.has_output();
        let idle = self
            .wires
            .link
            .as_mut()
            .is_none_or(|link| link.arm(wants_room));
        if self.progress(handler)? || !idle || self.exchange.staging.is_copying() {
            return Ok(false);
        }
        let blocked = self.wires.writer.is_blocked();
        if let Some(fd) = self
            .reader
            .fd()
            .filter(|_| blocked != self.watching_for_room)
        {
            let flags = if blocked {
                EventFlags::IN | EventFlags::OUT
            } else {
                EventFlags::IN
            };
            epoll::modify(&self.epoll, fd, EventData::new_u64(0), flags)
                .map_err(|errno| self.fail(Error::system("watch a connection")(errno)))?;
            self.watching_for_room = blocked;
        }
        Ok(true)
    }

    fn check_open(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |it| Err(it.clone()))
    }

    fn check_message(&self, len: usize, limit: usize) -> Result<()> {
        self.check_open()?;
        if len > limit {
            return Err(Error::MessageTooLong { len, limit });
        }
        Ok(())
    }

    fn step(&mut self, on_socket: bool, handler: Handler<'_>) -> Result<bool> {
        if std::mem::replace(&mut self.is_in_step, true) {
            return Err(Error::Panicked);
        }
        let Wires { link, writer } = &mut self.wires;
        let received = self.exchange.counters.messages_received;
        let mut worked = on_socket && writer.flush();
        let mut inbound = Inbound {
            exchange: &mut self.exchange,
            writer,
            handler,
        };
        if let Some(link) = link {
            worked |= link.poll(&mut inbound)?;
        }
        if on_socket && self.reader.poll(&mut FromSocket { inbound, link })? {
            (worked, self.heard) = (true, true);
        }
        self.heard |= self.exchange.counters.messages_received != received;
        if self.exchange.staging.has_work() {
            worked |= self.exchange.stage(&mut self.wires, handler)?;
        }
        worked |= self.exchange.has_pumping() && self.exchange.pump(&mut self.wires, handler);
        self.is_in_step = false;
        Ok(worked)
    }

    fn run_timers(&mut self, now: Instant, handler: Handler<'_>) -> Result<bool> {
        let beat = self.liveness.take_beat(now);
        if let Some(link) = &mut self.wires.link {
            self.heard |= link.service(now, beat)?;
        }
        if beat {
            self.wires.writer.rest();
            self.wires
                .writer
                .try_send(&Header::new(Kind::Heartbeat, 0, 0, 0), [&[], &[]]);
        }
        let worked = self.step(true, handler)?;
        self.liveness.check(now, std::mem::take(&mut self.heard))?;
        Ok(worked)
    }

    /// Delivers what the peer put on the direct link before its sockets closed, which may end in
    /// a goodbye.
    fn last_words(&mut self, handler: Handler<'_>) -> Option<Error> {
        let Wires { link, writer } = &mut self.wires;
        let mut inbound = Inbound {
            exchange: &mut self.exchange,
            writer,
            handler,
        };
        link.as_mut()?
            .poll(&mut inbound)
            .err()
            .filter(|error| matches!(error, Error::Closed))
    }

    fn fail(&mut self, error: Error) -> Error {
        if self.failure.is_none() {
            self.exchange.counters = ConnectionStats {
                rails: 0,
                ..self.stats()
            };
            self.withheld.clear();
            // The link goes first, so that no device is using a registration when it ends.
            if let Some(link) = self.wires.link.take() {
                self.straggler = link.retire();
            }
            self.exchange.custody.end(self.straggler.as_ref());
            // An owner's destructor may panic in this, and then the drop comes here again.
            self.exchange.clear();
            (self.claim, self.bootstrap) = (None, None);
            (self.reader, self.wires.writer) = (Reader::default(), Writer::default());
        }
        self.failure.get_or_insert(error).clone()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.fail(Error::Closed);
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer)
            .field("link", &self.link)
            .finish_non_exhaustive()
    }
}
