//! Follows a schedule, and decides for each action how its bytes move: mapped, fetched, written,
//! announced or in messages.
//!
//! Every slice is checked against its buffer here. That ranks do not race each other is the
//! schedule's part, which the model in the algorithms' tests holds it to.

mod reduce;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::{mem, slice};

use foldhash::fast::FixedState;
use tensor_transport::communicator::{Access, Exposed, Span, Transfer, Window, copy, span_of};
use tensor_transport::{Piece, Tensor};

use self::reduce::Pointers;
use super::check::Payload;
use super::memory::Role;
use super::staging::YieldingCopier;
use super::{Arithmetic, Executor, Operands, send, tag};
use crate::collective::algorithms::{Origin, ShardedSchedule, Sharding};
use crate::collective::schedule::{Action, BufferId, DEPTH, Round, Schedule, Slice};
use crate::collective::select::Algorithm;
use crate::collective::{Call, Destination, Partition, chunks};
use crate::{Error, Result};

/// With a fixed seed, a simulation sees the leases end in the same order each time.
type ByBuffer<T> = HashMap<(usize, BufferId), T, FixedState>;

/// They are empty between calls, and keep their capacity.
#[derive(Default)]
pub(super) struct Tables {
    /// Oldest first.
    transfers: VecDeque<InFlight>,
    attached: ByBuffer<Attached>,
    exposed: ByBuffer<Exposed>,
    round: Round,
    pointers: Pointers,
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
    executor: &'a mut Executor,
    call: Call,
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
        self.executor.tables.transfers.clear();
        self.executor.tables.attached.clear();
        self.executor.tables.exposed.clear();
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
        executor: &'a mut Executor,
        call: Call,
        mut operands: Operands<'a>,
        writes_output: bool,
        Arithmetic { spec, kernel }: Arithmetic<'b>,
    ) -> Result<Self> {
        let node = executor.communicator.node();
        let output = operands.output.span(node, writes_output)?;
        let input = match &mut operands.input {
            Some(input) => input.span(node, false)?,
            None => part(&output, operands.part.clone().unwrap_or(0..output.len())),
        };
        Ok(Self {
            executor,
            call,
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

    pub async fn sharded(
        self,
        algorithm: Algorithm,
        shards: &Partition,
        origin: Origin,
        destination: Destination,
    ) -> Result<()> {
        let sharding = Sharding {
            topology: &self.executor.topology.clone(),
            shards,
            origin,
            destination,
            is_on_device: self.input.device().is_some(),
        };
        self.follow(ShardedSchedule::new(algorithm, sharding).get())
            .await
    }

    pub async fn follow(mut self, schedule: &dyn Schedule) -> Result<()> {
        let mut round = mem::take(&mut self.executor.tables.round);
        self.scratch = self.reserve(Role::Scratch, schedule.scratch_len()).await?;
        round.clear();
        schedule.setup(&mut round);
        // Connections are made side by side. Those of the check exist.
        for action in &round.actions {
            if let &Action::Expose { to: rank, .. }
            | &Action::Attach { from: rank, .. }
            | &Action::Send {
                to: Slice { rank, .. },
                ..
            } = action
                && !self
                    .executor
                    .topology
                    .partners()
                    .any(|partner| partner == rank)
            {
                self.executor.communicator.connect(rank);
            }
        }
        for index in 0..=schedule.rounds() {
            if index == 1 {
                self.fetched = self.reserve(Role::Fetched, self.fetched_len).await?;
            } else if index > 1 {
                // Peers may be waiting for this process to serve their transfers.
                self.executor.communicator.yield_now().await;
            }
            if index > 0 {
                round.clear();
                schedule.round(index - 1, &mut round);
            }
            for position in 0..round.actions.len() {
                self.perform(&round, position).await?;
            }
        }
        self.executor.tables.round = round;

        // A release says that all went well, which only a write that has ended can.
        self.await_transfers(|it| !it.is_read).await?;
        (self.executor.tables.attached.drain()).try_for_each(|(_, it)| it.window.release())?;
        self.await_transfers(|_| true).await?;
        for exposed in self.executor.tables.exposed.values_mut() {
            exposed.await?;
        }
        self.executor
            .workspace
            .keep(Role::Scratch, self.scratch.take());
        self.executor
            .workspace
            .keep(Role::Fetched, self.fetched.take());
        Ok(())
    }

    async fn reserve(&mut self, role: Role, len: usize) -> Result<Option<Tensor>> {
        let place = (self.operands.location(), role);
        Ok(match len {
            0 => None,
            _ => Some(self.executor.workspace.take(place, len).await?),
        })
    }

    async fn perform(&mut self, round: &Round, position: usize) -> Result<()> {
        match round.actions[position] {
            Action::Expose {
                slice,
                to,
                is_writable,
            } => self.expose(slice, to, is_writable).await,
            Action::Check { checksum: None } => {
                self.executor.check(self.call, Payload::Nothing).await
            }
            Action::Check {
                checksum: Some(own),
            } => {
                let mut sum = [own];
                self.executor.check_and_sum(self.call, &mut sum).await?;
                // The caller finds out which they are.
                (sum == [0]).then_some(()).ok_or(Error::PartsDiffer {
                    from: 0,
                    to: 0,
                    sent: 0,
                    expected: 0,
                })
            }
            Action::Attach {
                from,
                buffer,
                fetch_len,
            } => self.attach(from, buffer, fetch_len).await,
            Action::Send { from, to } => {
                let has_sequel = matches!(
                    round.actions.get(position + 1),
                    Some(Action::Send { from: next, to: next_to })
                        if (next.buffer, next_to.rank) == (from.buffer, to.rank)
                );
                self.send(from, to, has_sequel).await
            }
            Action::Recv { from, to } => self.recv(from, to).await,
            Action::Read { from, to } => self.read(from, self.buffer(to.buffer), to.start).await,
            Action::Fetch(from) => {
                let Some(ring) = &mut self.attached(from).ring else {
                    return Ok(());
                };
                let slot = ring.slot(ring.fetched, from.len);
                ring.fetched += 1;
                self.read(from, whole(&self.fetched), slot.start).await
            }
            Action::Copy { from, to } => {
                let (from, to) = (self.local(from), self.local(to));
                if from.as_ptr() == to.as_ptr() {
                    return Ok(());
                }
                self.claim(&from, false).await?;
                self.claim(&to, true).await?;
                let mut copier = YieldingCopier::new(&self.executor.communicator);
                // SAFETY: both lie in this call's buffers, and no transfer is in their way.
                unsafe { copier.copy(&from, &to) }.await
            }
            Action::Reduce(ref reduce) => self.reduce(reduce, &round.slices).await,
            Action::Signal(to) => {
                Ok(send(&self.executor.communicator, to, tag::SIGNAL, &[], &[]).await?)
            }
            Action::Await(from) => Ok(self
                .executor
                .communicator
                .recv(from, tag::SIGNAL, |_| ())
                .await?),
        }
    }

    fn buffer(&self, buffer: BufferId) -> Span {
        match buffer {
            BufferId::Input => self.input.clone(),
            BufferId::Output => self.output.clone(),
            BufferId::Scratch => whole(&self.scratch),
        }
    }

    fn local(&self, slice: Slice) -> Span {
        let bytes = slice.start..slice.start + slice.len;
        match slice.buffer {
            BufferId::Input => part(&self.input, bytes),
            BufferId::Output => part(&self.output, bytes),
            BufferId::Scratch => part(&whole(&self.scratch), bytes),
        }
    }

    fn attached(&mut self, slice: Slice) -> &mut Attached {
        let attached = self
            .executor
            .tables
            .attached
            .get_mut(&(slice.rank, slice.buffer));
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
            (BufferId::Input, Some(input)) => input.access(),
            _ => output.access(),
        };
        let (tag, span) = (slice.buffer as u64, self.local(slice));
        // SAFETY: the buffers are borrowed for as long as this lives, whose drop ends the lease. A
        // peer can write after that only to a tensor, which is then dropped.
        let exposed = unsafe { self.executor.communicator.expose(to, tag, span, access) }.await?;
        self.executor
            .tables
            .exposed
            .insert((to, slice.buffer), exposed);
        Ok(())
    }

    async fn attach(&mut self, from: usize, buffer: BufferId, fetch_len: usize) -> Result<()> {
        let window = self
            .executor
            .communicator
            .attach(from, buffer as u64)
            .await?;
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
        self.executor
            .tables
            .attached
            .insert((from, buffer), attached);
        Ok(())
    }

    async fn send(&mut self, from: Slice, to: Slice, has_sequel: bool) -> Result<()> {
        let (tag, span) = (from.buffer as u64, self.local(from));
        self.claim(&span, false).await?;
        let target = self.executor.tables.attached.get(&(to.rank, to.buffer));
        if target.is_some_and(|it| it.window.lease().is_writable()) {
            let (whole, piece) = (
                self.buffer(from.buffer),
                Piece::new(from.start, to.start, to.len),
            );
            // SAFETY: an action that writes these bytes first waits for the transfer.
            let transfer = unsafe { self.window(to)?.write(whole, &[piece]) };
            return self.track(transfer, &span, false).await;
        }
        if self
            .executor
            .tables
            .exposed
            .contains_key(&(to.rank, from.buffer))
        {
            self.unannounced += from.len;
            if !has_sequel {
                let len = (mem::take(&mut self.unannounced) as u64).to_le_bytes();
                send(&self.executor.communicator, to.rank, tag, &len, &[]).await?;
            }
            return Ok(());
        }
        for bytes in chunks(0..span.len(), self.executor.topology.eager_limit) {
            let (mut piece, room) = (part(&span, bytes), &mut self.executor.message);
            if piece.device().is_some() {
                room.resize(piece.len(), 0);
                let on_host = Span::foreign(room.as_mut_ptr(), room.len());
                // SAFETY: the piece is this call's, and the room is as long.
                unsafe { copy(&piece, &on_host) }?;
                piece = on_host;
            }
            // SAFETY: the bytes are the host's, and nothing writes them while they are sent.
            let bytes = unsafe { slice::from_raw_parts(piece.as_ptr(), piece.len()) };
            send(&self.executor.communicator, to.rank, tag, &[], bytes).await?;
        }
        Ok(())
    }

    async fn recv(&mut self, from: Slice, to: Slice) -> Result<()> {
        let (rank, tag) = (from.rank, from.buffer as u64);
        if (self.executor.tables.exposed.get(&(rank, to.buffer))).is_some_and(Exposed::is_writable)
        {
            return Ok(());
        }
        if let Some(source) = self.executor.tables.attached.get_mut(&(rank, from.buffer)) {
            while source.announced < to.len {
                let number = |message: &[u8]| message.try_into().map(u64::from_le_bytes).ok();
                let len = self.executor.communicator.recv(rank, tag, number).await?;
                let announced = len.and_then(|len| source.announced.checked_add(len as usize));
                source.announced = announced.ok_or(Error::Garbled { rank })?;
            }
            source.announced -= to.len;
            return self.read(from, self.buffer(to.buffer), to.start).await;
        }
        let span = self.local(to);
        self.claim(&span, true).await?;
        for bytes in chunks(0..span.len(), self.executor.topology.eager_limit) {
            let (place, room) = (part(&span, bytes), &mut self.executor.message);
            let store = |message: &[u8]| match message.len() == place.len() {
                // SAFETY: the place is this call's, and has this length.
                true => {
                    Ok(unsafe { copy(&Span::foreign(message.as_ptr(), message.len()), &place) }?)
                }
                false => Err(Error::Garbled { rank }),
            };
            if place.device().is_none() {
                self.executor.communicator.recv(rank, tag, store).await??;
            } else {
                // A copy to a device would take too long with the node locked.
                (self
                    .executor
                    .communicator
                    .recv(rank, tag, |message| message.clone_into(room)))
                .await?;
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
        // SAFETY: an action that touches these bytes first waits for the transfer.
        let transfer = unsafe { self.window(from)?.read(buffer, &[piece]) };
        self.track(transfer, &place, true).await
    }

    async fn track(&mut self, transfer: Transfer, span: &Span, is_read: bool) -> Result<()> {
        let Tables {
            transfers,
            attached,
            ..
        } = &mut self.executor.tables;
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
        let transfers = &mut self.executor.tables.transfers;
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
