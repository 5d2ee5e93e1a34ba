//! What a connection does with frames, whatever link carries them: messages, releases, and
//! transfers that the owner of the memory serves. It does no I/O.

use std::collections::VecDeque;

use zerocopy::{FromBytes, IntoBytes};

use super::custody::{Custody, SUCCEEDED};
use super::staging::{News, Staging};
use super::{ConnectionStats, Event};
use crate::copy::copy_part;
use crate::fair_queue::FairQueue;
use crate::frame::{Body, Header, Kind};
use crate::lease::{Board, Loans};
use crate::link::MESSAGE_LIMIT;
use crate::tagged_queue::TaggedQueue;
use crate::transfer::{Direction, Piece, Plan, Requested};
use crate::{Error, Lease, Outcome, Result, Span, Transfer};

const PIECES_PER_REQUEST: usize = MESSAGE_LIMIT / size_of::<Requested>();
/// Bulk bytes sent in one call, so that other peers and threads get their turn.
const SEND_BUDGET: usize = 2 << 20;
/// From this size, sending a piece with no copy saves more than the question after it costs.
const BY_PAGES: u64 = 1 << 20;
/// Emptied backlog buffers kept for reuse.
const SPARES: usize = 64;

const UNADDRESSABLE: Error = Error::Protocol("it took a device's memory for the host's");

pub(super) type Handler<'a> = &'a mut dyn FnMut(Event<'_>);

/// Where frames leave.
pub(super) trait Outlet {
    fn max_bulk(&self) -> usize;

    fn try_send(&mut self, header: &Header, body: Body<'_>) -> bool;

    /// # Safety
    /// `body` stays valid and unchanged until `is_borrowing` is false.
    unsafe fn try_send_bulk(&mut self, header: &Header, body: &[u8]) -> bool;

    fn is_borrowing(&self) -> bool;

    fn can_send_pages(&mut self) -> bool;
}

/// A read that waits for its owner to send the bytes.
struct ServedRead {
    transfer: Transfer,
    missing: u64,
    /// Whether some of its bytes came as pages.
    is_doubtful: bool,
}

/// Bulk bytes on their way out.
enum Stream {
    Answer { read: u64, source: Span, plan: Plan },
    Write(Transfer),
}

/// What can stop a stream early.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stopper {
    Lease(u64),
    Token(u64),
}

pub(super) struct Exchange {
    pub loans: Loans,
    pub custody: Custody,
    pub counters: ConnectionStats,
    pub staging: Staging,
    /// By token. A read's number here is its id on the wire.
    reads: TaggedQueue<u64, ServedRead>,
    streams: FairQueue<Stopper, Stream>,
    /// Frames that found no room. They go before any further bulk bytes.
    backlog: VecDeque<(Header, Vec<u8>)>,
    /// How many frames have been sent or are in the backlog, bulk bytes apart.
    pub control_frames: u64,
    spares: Vec<Vec<u8>>,
    cancelled: VecDeque<Transfer>,
}

impl Exchange {
    pub fn new(board: Option<Board>) -> Self {
        Self {
            loans: Loans::new(board),
            custody: Custody::default(),
            counters: ConnectionStats::default(),
            staging: Staging::default(),
            reads: TaggedQueue::default(),
            streams: FairQueue::default(),
            backlog: VecDeque::new(),
            control_frames: 0,
            spares: Vec::new(),
            cancelled: VecDeque::new(),
        }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// How many of the control frames the outlet has taken.
    pub fn handed_over(&self) -> u64 {
        self.control_frames - self.backlog.len() as u64
    }

    pub fn has_output(&self) -> bool {
        self.has_backlog() || !self.streams.is_empty()
    }

    pub fn is_transferring(&self) -> bool {
        self.has_output() || !self.reads.is_empty() || self.staging.has_work()
    }

    pub fn has_pumping(&self) -> bool {
        self.has_output() || !self.cancelled.is_empty()
    }

    pub fn send(&mut self, outlet: &mut dyn Outlet, header: Header, body: Body<'_>) {
        if self.has_backlog() || !outlet.try_send(&header, body) {
            self.queue(header, body);
        } else {
            self.control_frames += 1;
        }
    }

    fn queue(&mut self, header: Header, body: Body<'_>) {
        let mut bytes = self.spares.pop().unwrap_or_default();
        body.iter().for_each(|part| bytes.extend_from_slice(part));
        self.backlog.push_back((header, bytes));
        self.control_frames += 1;
    }

    pub fn queue_signal(&mut self, kind: Kind, id: u64) {
        self.queue(Header::new(kind, id, 0, 0), [&[], &[]]);
    }

    /// Carries out `transfer` with frames, or by staging if the host cannot address an end of it.
    pub fn serve(&mut self, transfer: Transfer) {
        if transfer.involves_device() {
            self.staging.adopt(transfer);
        } else if transfer.direction == Direction::Write {
            let (stopper, bytes) = (Stopper::Token(transfer.token), transfer.plan.bytes());
            self.streams.push(stopper, bytes, Stream::Write(transfer));
        } else {
            self.ask(transfer);
        }
    }

    /// Asks the owner for a read's bytes, or to confirm that it has placed a write's.
    fn ask(&mut self, transfer: Transfer) {
        let id = self.reads.next_number();
        let (all, missing) = match transfer.direction {
            Direction::Read => (transfer.plan.pieces(), transfer.plan.bytes()),
            Direction::Write => (&[][..], 0),
        };
        // An empty read still asks, and so learns whether the lease stands.
        for pieces in all
            .chunks(PIECES_PER_REQUEST)
            .chain(all.is_empty().then_some(all))
        {
            let mut body = self.spares.pop().unwrap_or_default();
            for &piece in pieces {
                body.extend_from_slice(Requested::from(piece).as_bytes());
            }
            let header = Header::new(Kind::ReadRequest, transfer.lease.id(), id, body.len());
            self.backlog.push_back((header, body));
            self.control_frames += 1;
        }
        let read = ServedRead {
            missing,
            is_doubtful: false,
            transfer,
        };
        self.reads.push(read.transfer.token, read);
    }

    /// Stops served transfers with this token. The caller must detach the outlet.
    pub fn cancel(&mut self, token: u64) {
        self.cancel_jobs(token);
        while let Some(read) = self.reads.take_tagged(token) {
            self.cancelled.push_back(read.transfer);
        }
        while let Some(Stream::Write(write)) = self.streams.take_tagged(Stopper::Token(token)) {
            self.cancelled.push_back(write);
        }
    }

    /// Ends a loan early, and says whether the outlet must be detached.
    pub fn revoke(&mut self, loan: u64) -> bool {
        self.loans.revoke(loan);
        self.stop_answering(loan)
    }

    /// Stops serving a lease, and says whether the outlet must be detached.
    fn stop_answering(&mut self, ended: u64) -> bool {
        self.staging.await_copies(Some(ended));
        let (stopper, mut has_stopped) = (Stopper::Lease(ended), false);
        while let Some(Stream::Answer { read, .. }) = self.streams.take_tagged(stopper) {
            self.queue_signal(Kind::ReadRefused, read);
            has_stopped = true;
        }
        has_stopped
    }

    pub fn finish(&mut self, transfer: Transfer, outcome: Outcome, handler: Handler<'_>) {
        if transfer.is_internal() {
            return self
                .staging
                .news
                .push_back(News::Finished(transfer, outcome));
        }
        if let (Outcome::Done, Some(notice)) = (outcome, transfer.notice) {
            self.queue_signal(Kind::Notice, notice.into());
        }
        let (token, lease, held) = (transfer.token, transfer.lease.id(), transfer.held);
        // A registration made for this transfer ends before its memory is handed back.
        drop(transfer);
        let Some(slot) = held else {
            return handler(Event::Finished { token, outcome });
        };
        let (buffer, release) = self.custody.finish(slot, lease);
        if let Some(header) = release {
            self.queue(header, [&[], &[]]);
        }
        handler(Event::Transferred {
            token,
            outcome,
            buffer,
        });
    }

    /// Sends what there is room for, and says whether anything happened.
    pub fn pump(&mut self, outlet: &mut dyn Outlet, handler: Handler<'_>) -> bool {
        let mut worked = !self.cancelled.is_empty();
        while let Some(transfer) = self.cancelled.pop_front() {
            self.finish(transfer, Outcome::Cancelled, handler);
        }
        let mut budget = SEND_BUDGET;
        loop {
            worked |= self.flush(outlet);
            if self.has_backlog() || budget == 0 || outlet.is_borrowing() {
                return worked;
            }
            let (kind, id, source, plan) = match self.streams.front_mut() {
                None => return worked,
                Some(Stream::Answer { read, source, plan }) => {
                    (Kind::ReadData, *read, &*source, plan)
                }
                Some(Stream::Write(t)) => (Kind::WriteData, t.lease.id(), &t.local, &mut t.plan),
            };
            if let Some(chunk) = plan.peek(outlet.max_bulk()) {
                let len = chunk.len as usize;
                let is_long_answer = kind == Kind::ReadData && chunk.len >= BY_PAGES;
                let kind = match is_long_answer && outlet.can_send_pages() {
                    true => Kind::ReadPages,
                    false => kind,
                };
                // SAFETY: the piece was checked against the span, whose owner keeps it valid while
                // the stream is here. The stream stays until the outlet stops borrowing, or is
                // removed by a caller that detaches the outlet. The bytes are only copied, so
                // holders who race on one writable lease get no worse than a mix of old and new.
                let sent = unsafe {
                    let body = std::slice::from_raw_parts(source.at(chunk.local), len);
                    outlet.try_send_bulk(&Header::new(kind, id, chunk.remote, len), body)
                };
                if !sent {
                    return worked;
                }
                plan.take(len);
                self.counters.served_bytes += chunk.len;
                self.counters.moved_bytes += chunk.len;
                let is_finished = plan.is_finished();
                self.streams.charge(chunk.len, is_finished);
                if !is_finished {
                    budget = budget.saturating_sub(len.max(4096));
                }
            } else if let Some(Stream::Write(transfer)) = self.streams.pop_front() {
                // On a direct lease, a later transfer could overtake these frames.
                if transfer.confirmed || transfer.lease.is_direct() {
                    self.ask(transfer);
                } else {
                    self.finish(transfer, Outcome::Done, handler);
                }
            }
            worked = true;
        }
    }

    pub fn flush(&mut self, outlet: &mut dyn Outlet) -> bool {
        let mut any = false;
        while let Some((header, body)) = self.backlog.front()
            && outlet.try_send(header, [body, &[]])
        {
            any = true;
            if let Some((_, mut body)) = self.backlog.pop_front()
                && self.spares.len() < SPARES
            {
                body.clear();
                self.spares.push(body);
            }
        }
        any
    }

    /// Handles a whole frame. `detach` must make the outlet stop borrowing.
    pub fn receive(
        &mut self,
        header: &Header,
        body: &[u8],
        detach: impl FnOnce(),
        handler: Handler<'_>,
    ) -> Result<()> {
        let kind = header.kind()?;
        if matches!(
            kind,
            Kind::Message | Kind::Lent | Kind::Release | Kind::Notice
        ) {
            self.staging.flush_written()?;
        }
        match kind {
            Kind::Message => {
                self.counters.messages_received += 1;
                handler(Event::Message(body));
            }
            Kind::Lent => {
                let (lease, message) = lease_in(body)?;
                self.custody.borrow(lease)?;
                self.counters.messages_received += 1;
                handler(Event::Lent { lease, message });
            }
            Kind::Release => {
                let buffer = self.custody.take_back(header)?;
                let loan = self.loans.remove(header.id());
                let loan = loan.ok_or(Error::Protocol("it released a lease twice"))?;
                if self.stop_answering(header.id()) {
                    detach();
                }
                let succeeded = header.offset() & SUCCEEDED != 0;
                if let Some(device) = loan.span.device().filter(|_| loan.is_written_by_nic) {
                    self.staging.count_written(device, false);
                }
                let token = loan.token;
                if loan.is_internal {
                    self.staging
                        .news
                        .push_back(News::Released(token as usize, succeeded));
                    return Ok(());
                }
                drop(loan);
                handler(match buffer {
                    None => Event::Released { token, succeeded },
                    Some(buffer) => Event::Returned {
                        token,
                        succeeded,
                        buffer,
                    },
                });
            }
            Kind::ReadRequest => self.answer(header.id(), header.offset(), body)?,
            Kind::ReadData | Kind::ReadPages | Kind::WriteData => {
                if let Some(span) = self.span_for(header)? {
                    let start = span.at(header.offset());
                    // SAFETY: `span_for` checked the body's length against a span that its
                    // owner has given to this connection to write.
                    unsafe { copy_part(body.as_ptr(), start, body.len(), span.len()) };
                }
                self.placed(header, handler)?;
            }
            Kind::ReadRefused => {
                if let Some(read) = self.reads.take(header.id()) {
                    self.finish(read.transfer, Outcome::Revoked, handler);
                }
            }
            Kind::Stage => self.stage_chunk(header.id(), header.offset(), body)?,
            Kind::Staged => {
                let chunk = (!body.is_empty()).then(|| lease_in(body)).transpose()?;
                let news = News::Staged(header.id() as usize, chunk.map(|(lease, _)| lease));
                self.staging.news.push_back(news);
            }
            Kind::Pull => self.staging.news.push_back(News::Pull {
                loan: header.id(),
                offset: header.offset(),
                source: lease_in(body)?.0,
            }),
            Kind::Notice => handler(Event::Notice(header.id() as u32)),
            Kind::Goodbye => return Err(Error::Closed),
            Kind::Heartbeat => {}
            Kind::Tunnel | Kind::Rail => {
                return Err(Error::Protocol("it sent another link's frame"));
            }
        }
        Ok(())
    }

    fn answer(&mut self, lease: u64, read: u64, body: &[u8]) -> Result<()> {
        let pieces = <[Requested]>::ref_from_bytes(body)
            .map_err(|_| Error::Protocol("a read request is malformed"))?;
        let plan = Plan::new(pieces.iter().map(Piece::from));
        match self.loans.live(lease).map(|loan| &loan.span) {
            None => self.queue_signal(Kind::ReadRefused, read),
            Some(_) if plan.is_finished() => self.queue_signal(Kind::ReadData, read),
            Some(span) if span.device().is_some() => return Err(UNADDRESSABLE),
            Some(span)
                if plan
                    .pieces()
                    .iter()
                    .all(|piece| span.holds(piece.local, piece.len)) =>
            {
                let (source, bytes) = (span.clone(), plan.bytes());
                let answer = Stream::Answer { read, source, plan };
                self.streams.push(Stopper::Lease(lease), bytes, answer);
            }
            Some(_) => return Err(Error::Protocol("it read outside a lease")),
        }
        Ok(())
    }

    /// Where a bulk frame's body belongs, or `None` if its read or lease has ended.
    pub fn destination(&self, header: &Header) -> Result<Option<*mut u8>> {
        Ok(self.span_for(header)?.map(|span| span.at(header.offset())))
    }

    fn span_for(&self, header: &Header) -> Result<Option<&Span>> {
        let span = match header.kind()? {
            Kind::ReadData | Kind::ReadPages => self
                .reads
                .get(header.id())
                .map(|read| &read.transfer)
                .filter(|transfer| transfer.direction == Direction::Read)
                .map(|transfer| &transfer.local),
            _ => match self.loans.live(header.id()) {
                Some(loan) if !loan.writable => {
                    return Err(Error::Protocol("it wrote to a read-only lease"));
                }
                loan => loan.map(|loan| &loan.span),
            },
        };
        match span {
            Some(span) if span.device().is_some() => Err(UNADDRESSABLE),
            Some(span) if !span.holds(header.offset(), header.body_len() as u64) => {
                Err(Error::Protocol("it sent bytes for outside a buffer"))
            }
            span => Ok(span),
        }
    }

    pub fn placed(&mut self, header: &Header, handler: Handler<'_>) -> Result<()> {
        let len = header.body_len() as u64;
        self.counters.served_bytes += len;
        self.counters.moved_bytes += len;
        let (kind, id) = (header.kind()?, header.id());
        let Some(read) = self.reads.get_mut(id).filter(|_| kind != Kind::WriteData) else {
            return Ok(());
        };
        read.missing =
            (read.missing.checked_sub(len)).ok_or(Error::Protocol("it over-answered a read"))?;
        read.is_doubtful |= kind == Kind::ReadPages;
        if read.missing > 0 {
            return Ok(());
        }
        if std::mem::take(&mut read.is_doubtful) {
            let question = Header::new(Kind::ReadRequest, read.transfer.lease.id(), id, 0);
            self.queue(question, [&[], &[]]);
        } else if let Some(read) = self.reads.take(id) {
            self.finish(read.transfer, Outcome::Done, handler);
        }
        Ok(())
    }

    /// Forgets every span.
    pub fn clear(&mut self) {
        // The loans' memory must outlast the copies, and a chunk that is lent must outlast its lease.
        self.staging.await_copies(None);
        self.loans.revoke_all();
        self.staging = Staging::default();
        self.reads.clear();
        self.streams.clear();
        self.cancelled.clear();
        self.backlog.clear();
    }
}

fn lease_in(body: &[u8]) -> Result<(Lease, &[u8])> {
    postcard::take_from_bytes(body).map_err(|_| Error::Protocol("a lease is malformed"))
}
