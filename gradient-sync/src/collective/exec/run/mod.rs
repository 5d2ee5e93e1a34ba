//! Follows a schedule, and decides for each step how its bytes move: mapped, fetched, written,
//! announced or in messages.
//!
//! Every slice is checked against its buffer here. That ranks do not race each other is the
//! schedule's part, which the model in the algorithms' tests holds it to.

mod reduce;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::{mem, slice};

use foldhash::fast::FixedState;
use tensor_transport::communicator::{
    Access, Communicator, Exposed, Span, Transfer, Window, copy, span_of,
};
use tensor_transport::{Piece, Tensor};

use self::reduce::Pointers;
use super::check::{Payload, check, check_and_sum};
use super::kernel::Arithmetic;
use super::memory::{Purpose, Workspace};
use super::staging::Copier;
use super::{Operands, send, tag};
use crate::collective::schedule::{Buffer, DEPTH, Round, Schedule, Slice, Step};
use crate::collective::{Call, Topology, chunks};
use crate::{Error, Result};

/// With a fixed seed, a simulation sees the leases end in the same order each time.
type ByBuffer<T> = HashMap<(usize, Buffer), T, FixedState>;

/// They are empty between calls, and keep their capacity.
#[derive(Default)]
pub(super) struct Tables {
    /// Oldest first.
    transfers: VecDeque<InFlight>,
    attached: ByBuffer<Attached>,
    exposed: ByBuffer<Exposed>,
    round: Round,
    pointers: Pointers,
    /// A message on its way to or from a device.
    message: Vec<u8>,
}

struct InFlight {
    transfer: Transfer,
    /// Of this rank's end.
    addresses: Range<usize>,
    is_read: bool,
}

/// Another rank's buffer.
struct Attached {
    window: Window,
    /// The bytes that it has sent, and that no receive has taken.
    announced: usize,
    /// Unless the arithmetic can use the mapping.
    ring: Option<FetchRing>,
}

/// [`DEPTH`] slots of the memory for fetched chunks.
struct FetchRing {
    start: usize,
    slot_len: usize,
    fetched: usize,
    reduced: usize,
}

impl FetchRing {
    fn slot(&self, number: usize, len: usize) -> Range<usize> {
        assert!(len <= self.slot_len, "a fetch fits its slot");
        let start = self.start + number % DEPTH * self.slot_len;
        start..start + len
    }
}

/// One call. Dropping it ends every transfer and lease.
pub(super) struct Run<'a> {
    communicator: &'a Communicator,
    call: Call,
    topology: &'a Topology,
    tables: &'a mut Tables,
    workspace: &'a mut Workspace,
    operands: Operands<'a>,
    arithmetic: Arithmetic<'a>,
    input: Span,
    output: Span,
    scratch: Option<Tensor>,
    fetched: Option<Tensor>,
    fetched_len: usize,
    /// The bytes of a run of sends to one rank, which one message will announce.
    unannounced: usize,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.tables.transfers.clear();
        self.tables.attached.clear();
        self.tables.exposed.clear();
    }
}

fn part(span: &Span, bytes: Range<usize>) -> Span {
    let part = span.part(bytes.start, bytes.len());
    part.expect("a schedule stays within its buffers")
}

fn addresses(span: &Span) -> Range<usize> {
    span.as_ptr().addr()..span.as_ptr().addr() + span.len()
}

impl<'a> Run<'a> {
    pub fn new<'b: 'a>(
        communicator: &'a Communicator,
        call: Call,
        (topology, tables, workspace): (&'a Topology, &'a mut Tables, &'a mut Workspace),
        mut operands: Operands<'a>,
        writes_output: bool,
        Arithmetic { spec, kernel }: Arithmetic<'b>,
    ) -> Result<Self> {
        let output = operands.output.span(communicator.node(), writes_output)?;
        let input = match &mut operands.input {
            Some(input) => input.span(communicator.node(), false)?,
            None => part(&output, operands.part.clone().unwrap_or(0..output.len())),
        };
        Ok(Self {
            communicator,
            call,
            topology,
            tables,
            workspace,
            operands,
            arithmetic: Arithmetic { spec, kernel },
            input,
            output,
            scratch: None,
            fetched: None,
            fetched_len: 0,
            unannounced: 0,
        })
    }

    pub async fn follow(mut self, schedule: &dyn Schedule) -> Result<()> {
        let mut round = mem::take(&mut self.tables.round);
        self.scratch = self
            .reserve(Purpose::Scratch, schedule.scratch_len())
            .await?;
        round.clear();
        schedule.setup(&mut round);
        // Connections are made side by side. Those of the check exist.
        for step in &round.steps {
            if let &Step::Expose { to: rank, .. }
            | &Step::Attach { from: rank, .. }
            | &Step::Send {
                to: Slice { rank, .. },
                ..
            } = step
                && !self.topology.partners().any(|partner| partner == rank)
            {
                self.communicator.connect(rank);
            }
        }
        for index in 0..=schedule.rounds() {
            if index == 1 {
                self.fetched = self.reserve(Purpose::Fetched, self.fetched_len).await?;
            } else if index > 1 {
                // Peers may be waiting for this process to serve their transfers.
                self.communicator.yield_now().await;
            }
            if index > 0 {
                round.clear();
                schedule.round(index - 1, &mut round);
            }
            for position in 0..round.steps.len() {
                self.take_step(&round, position).await?;
            }
        }
        self.tables.round = round;

        // A release says that all went well, which only a write that has ended can.
        self.await_transfers(|it| !it.is_read).await?;
        (self.tables.attached.drain()).try_for_each(|(_, it)| it.window.release())?;
        self.await_transfers(|_| true).await?;
        for exposed in self.tables.exposed.values_mut() {
            exposed.await?;
        }
        self.workspace.keep(
            self.communicator.node(),
            Purpose::Scratch,
            self.scratch.take(),
        );
        self.workspace.keep(
            self.communicator.node(),
            Purpose::Fetched,
            self.fetched.take(),
        );
        Ok(())
    }

    async fn reserve(&mut self, purpose: Purpose, len: usize) -> Result<Option<Tensor>> {
        let place = (self.operands.location(), purpose);
        Ok(match len {
            0 => None,
            _ => Some(self.workspace.take(self.communicator, place, len).await?),
        })
    }

    async fn take_step(&mut self, round: &Round, position: usize) -> Result<()> {
        let communicator = self.communicator;
        match round.steps[position] {
            Step::Expose {
                slice,
                to,
                is_writable,
            } => self.expose(slice, to, is_writable).await,
            Step::Check { checksum: None } => {
                check(communicator, self.topology, self.call, Payload::Nothing).await
            }
            Step::Check {
                checksum: Some(own),
            } => {
                let mut sum = [own];
                check_and_sum(communicator, self.topology, self.call, &mut sum).await?;
                // The caller finds out which they are.
                (sum == [0]).then_some(()).ok_or(Error::PartsDiffer {
                    from: 0,
                    to: 0,
                    sent: 0,
                    expected: 0,
                })
            }
            Step::Attach {
                from,
                buffer,
                fetch_len,
            } => self.attach(from, buffer, fetch_len).await,
            Step::Send { from, to } => {
                let has_sequel = matches!(
                    round.steps.get(position + 1),
                    Some(Step::Send { from: next, to: next_to })
                        if (next.buffer, next_to.rank) == (from.buffer, to.rank)
                );
                self.send(from, to, has_sequel).await
            }
            Step::Recv { from, to } => self.recv(from, to).await,
            Step::Read { from, to } => self.read(from, self.buffer(to.buffer), to.start).await,
            Step::Fetch(from) => {
                let Some(ring) = &mut self.attached(from).ring else {
                    return Ok(());
                };
                let slot = ring.slot(ring.fetched, from.len);
                ring.fetched += 1;
                self.read(from, whole(&self.fetched), slot.start).await
            }
            Step::Copy { from, to } => {
                let (from, to) = (self.local(from), self.local(to));
                if from.as_ptr() == to.as_ptr() {
                    return Ok(());
                }
                self.claim(&from, false).await?;
                self.claim(&to, true).await?;
                let mut copier = Copier::new(communicator);
                // SAFETY: both lie in this call's buffers, and no transfer is in their way.
                unsafe { copier.copy(&from, &to) }.await
            }
            Step::Reduce(ref reduce) => self.reduce(reduce, &round.slices).await,
            Step::Signal(to) => Ok(send(communicator, to, tag::SIGNAL, &[], &[]).await?),
            Step::Await(from) => Ok(communicator.recv(from, tag::SIGNAL, |_| ()).await?),
        }
    }

    fn buffer(&self, buffer: Buffer) -> Span {
        match buffer {
            Buffer::Input => self.input.clone(),
            Buffer::Output => self.output.clone(),
            Buffer::Scratch => whole(&self.scratch),
        }
    }

    fn local(&self, slice: Slice) -> Span {
        let bytes = slice.start..slice.start + slice.len;
        match slice.buffer {
            Buffer::Input => part(&self.input, bytes),
            Buffer::Output => part(&self.output, bytes),
            Buffer::Scratch => part(&whole(&self.scratch), bytes),
        }
    }

    fn attached(&mut self, slice: Slice) -> &mut Attached {
        let attached = self.tables.attached.get_mut(&(slice.rank, slice.buffer));
        attached.expect("a schedule attaches what it uses")
    }

    /// The window that holds another rank's slice.
    fn window(&mut self, slice: Slice) -> Result<&Window> {
        let window = &self.attached(slice).window;
        let fits = slice.start + slice.len <= window.lease().len();
        (fits.then_some(window)).ok_or(Error::Garbled { rank: slice.rank })
    }

    async fn expose(&mut self, slice: Slice, to: usize, is_writable: bool) -> Result<()> {
        let Operands { input, output, .. } = &mut self.operands;
        let access = match (slice.buffer, input) {
            _ if !is_writable => Access::Read,
            (Buffer::Input, Some(input)) => input.access(),
            _ => output.access(),
        };
        let (tag, span) = (slice.buffer as u64, self.local(slice));
        // SAFETY: the buffers are borrowed for as long as this lives, whose drop ends the lease. A
        // peer can write after that only to a tensor, which is then dropped.
        let exposed = unsafe { self.communicator.expose(to, tag, span, access) }.await?;
        self.tables.exposed.insert((to, slice.buffer), exposed);
        Ok(())
    }

    async fn attach(&mut self, from: usize, buffer: Buffer, fetch_len: usize) -> Result<()> {
        let window = self.communicator.attach(from, buffer as u64).await?;
        let is_mapped = self.input.device().is_none() && window.mapping().is_some();
        let ring = (!is_mapped).then(|| FetchRing {
            start: self.fetched_len,
            slot_len: fetch_len,
            fetched: 0,
            reduced: 0,
        });
        self.fetched_len += usize::from(!is_mapped) * DEPTH * fetch_len;
        let attached = Attached {
            window,
            announced: 0,
            ring,
        };
        self.tables.attached.insert((from, buffer), attached);
        Ok(())
    }

    async fn send(&mut self, from: Slice, to: Slice, has_sequel: bool) -> Result<()> {
        let (communicator, tag, span) = (self.communicator, from.buffer as u64, self.local(from));
        self.claim(&span, false).await?;
        let target = self.tables.attached.get(&(to.rank, to.buffer));
        if target.is_some_and(|it| it.window.lease().is_writable()) {
            let (whole, piece) = (
                self.buffer(from.buffer),
                Piece::new(from.start, to.start, to.len),
            );
            // SAFETY: a step that writes these bytes first waits for the transfer.
            let transfer = unsafe { self.window(to)?.write(whole, &[piece]) };
            return self.track(transfer, &span, false).await;
        }
        if self.tables.exposed.contains_key(&(to.rank, from.buffer)) {
            self.unannounced += from.len;
            if !has_sequel {
                let len = (mem::take(&mut self.unannounced) as u64).to_le_bytes();
                send(communicator, to.rank, tag, &len, &[]).await?;
            }
            return Ok(());
        }
        for bytes in chunks(0..span.len(), self.topology.eager_limit) {
            let (mut piece, room) = (part(&span, bytes), &mut self.tables.message);
            if piece.device().is_some() {
                room.resize(piece.len(), 0);
                let on_host = Span::foreign(room.as_mut_ptr(), room.len());
                // SAFETY: the piece is this call's, and the room is as long.
                unsafe { copy(&piece, &on_host) }?;
                piece = on_host;
            }
            // SAFETY: the bytes are the host's, and nothing writes them while they are sent.
            let bytes = unsafe { slice::from_raw_parts(piece.as_ptr(), piece.len()) };
            send(communicator, to.rank, tag, &[], bytes).await?;
        }
        Ok(())
    }

    async fn recv(&mut self, from: Slice, to: Slice) -> Result<()> {
        let (communicator, rank, tag) = (self.communicator, from.rank, from.buffer as u64);
        if (self.tables.exposed.get(&(rank, to.buffer))).is_some_and(Exposed::is_writable) {
            return Ok(());
        }
        if let Some(source) = self.tables.attached.get_mut(&(rank, from.buffer)) {
            while source.announced < to.len {
                let number = |message: &[u8]| message.try_into().map(u64::from_le_bytes).ok();
                let len = communicator.recv(rank, tag, number).await?;
                let announced = len.and_then(|len| source.announced.checked_add(len as usize));
                source.announced = announced.ok_or(Error::Garbled { rank })?;
            }
            source.announced -= to.len;
            return self.read(from, self.buffer(to.buffer), to.start).await;
        }
        let span = self.local(to);
        self.claim(&span, true).await?;
        for bytes in chunks(0..span.len(), self.topology.eager_limit) {
            let (place, room) = (part(&span, bytes), &mut self.tables.message);
            let store = |message: &[u8]| match message.len() == place.len() {
                // SAFETY: the place is this call's, and has this length.
                true => {
                    Ok(unsafe { copy(&Span::foreign(message.as_ptr(), message.len()), &place) }?)
                }
                false => Err(Error::Garbled { rank }),
            };
            if place.device().is_none() {
                communicator.recv(rank, tag, store).await??;
            } else {
                // A copy to a device would take too long with the node locked.
                (communicator.recv(rank, tag, |message| message.clone_into(room))).await?;
                store(room)?;
            }
        }
        Ok(())
    }

    /// Starts to read `from` into `buffer` at `start`. The link sees the whole buffer, since it
    /// writes a long one past the cache.
    async fn read(&mut self, from: Slice, buffer: Span, start: usize) -> Result<()> {
        let place = part(&buffer, start..start + from.len);
        self.claim(&place, true).await?;
        let piece = Piece::new(start, from.start, from.len);
        // SAFETY: a step that touches these bytes first waits for the transfer.
        let transfer = unsafe { self.window(from)?.read(buffer, &[piece]) };
        self.track(transfer, &place, true).await
    }

    async fn track(&mut self, transfer: Transfer, span: &Span, is_read: bool) -> Result<()> {
        let Tables {
            transfers,
            attached,
            ..
        } = self.tables;
        transfers.push_back(InFlight {
            transfer,
            addresses: addresses(span),
            is_read,
        });
        if transfers.len() > 2 * DEPTH * attached.len()
            && let Some(oldest) = transfers.pop_front()
        {
            oldest.transfer.await?;
        }
        Ok(())
    }

    /// Waits for the transfers that are in the way of reading `span`, or of writing it.
    async fn claim(&mut self, span: &Span, writes: bool) -> Result<()> {
        let Range { start, end } = addresses(span);
        let overlaps = move |it: &InFlight| it.addresses.start < end && start < it.addresses.end;
        (self.await_transfers(move |it| (writes || it.is_read) && overlaps(it))).await
    }

    async fn await_transfers(&mut self, is_meant: impl Fn(&InFlight) -> bool) -> Result<()> {
        let transfers = &mut self.tables.transfers;
        while let Some(index) = transfers.iter().position(&is_meant)
            && let Some(meant) = transfers.remove(index)
        {
            meant.transfer.await?;
        }
        Ok(())
    }
}

fn whole(tensor: &Option<Tensor>) -> Span {
    span_of(
        tensor
            .as_ref()
            .expect("a schedule asks for the memory that it uses"),
    )
}
