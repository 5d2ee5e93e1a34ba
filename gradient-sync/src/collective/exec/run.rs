//! Follows a schedule, one action after another.

use std::mem;

use tensor_transport::communicator::{Access, Span, span_of};
use tensor_transport::{Location, Tensor};

use super::copies::CopyBatch;
use super::memory::Role;
use super::staging::YieldingCopier;
use super::{Arithmetic, Backend, Executor, Operands, Sources, send, tag};
use crate::Result;
use crate::collective::Call;
use crate::collective::algorithms::recursive_doubling::Hop;
use crate::collective::schedule::{Action, BufferId, Reduce, Round, Schedule, Slice, Values};

/// The arguments of a kernel.
#[derive(Default)]
pub(super) struct Pointers {
    sources: Vec<*const u8>,
    targets: Vec<*mut u8>,
    weights: Vec<f64>,
}

// SAFETY: the lists are filled anew for each action, with memory that any thread may use.
unsafe impl Send for Pointers {}

/// One call. It borrows or owns all its buffers, and dropping it ends every transfer and lease.
pub(super) struct Run<'a> {
    executor: &'a mut Executor,
    call: Call,
    operands: Operands<'a>,
    arithmetic: Arithmetic<'a>,
    /// Of the arithmetic.
    location: Location,
    backend: Backend,
    batch: CopyBatch,
    /// The other ranks' slices that the batch reads.
    batch_sources: Vec<Slice>,
    /// The memory for fetched chunks, and then each [`BufferId`].
    buffers: [Span; 4],
    reserved: [Option<Tensor>; 2],
}

const FETCHED: usize = 0;

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.executor.rma.clear();
    }
}

impl<'a> Run<'a> {
    pub fn new<'b: 'a>(
        executor: &'a mut Executor,
        call: Call,
        mut operands: Operands<'a>,
        Arithmetic { spec, kernel }: Arithmetic<'b>,
    ) -> Result<Self> {
        let (node, links) = (executor.communicator.node(), executor.topology.links);
        let [input, output] = operands.spans(node, links.rdma)?;
        let none = || Span::foreign(std::ptr::null(), 0);
        Ok(Self {
            backend: executor.workspace.backend_for_copies(operands.location())?,
            batch: CopyBatch::default(),
            batch_sources: Vec::new(),
            executor,
            call,
            location: operands.location(),
            operands,
            arithmetic: Arithmetic { spec, kernel },
            buffers: [none(), input, output, none()],
            reserved: [None, None],
        })
    }

    /// `at_once` takes over after the setup if every buffer that it attaches is mapped.
    pub async fn follow<'s>(
        &mut self,
        mut schedule: &'s dyn Schedule,
        at_once: Option<&'s dyn Schedule>,
    ) -> Result<()> {
        let mut round = mem::take(&mut self.executor.round);
        (self.reserve(Role::Scratch, schedule.scratch_len())).await?;
        round.clear();
        schedule.setup(&mut round);
        // Connections are made side by side. Those of the check exist.
        let Executor {
            communicator,
            topology,
            ..
        } = &*self.executor;
        let peers = round.actions.iter().filter_map(Action::peer);
        (peers.filter(|&peer| topology.partners().all(|it| it != peer)))
            .for_each(|peer| communicator.connect(peer));
        // What goes before the check shares a packet with the check's first message.
        if let (true, Some(&Hop::Send(to))) = (topology.links.tcp, topology.hops.first()) {
            communicator.set_cork(to, true);
        }
        self.perform_all(&round).await?;
        if let Some(at_once) = at_once.filter(|_| self.executor.rma.are_all_mapped()) {
            schedule = at_once;
        }
        (self.reserve(Role::Fetched, self.executor.rma.fetched_len())).await?;
        for index in 0..schedule.rounds() {
            if index > 0 {
                // Peers may be waiting for this process to serve their transfers.
                self.executor.communicator.yield_now().await;
            }
            round.clear();
            schedule.round(index, &mut round);
            self.perform_all(&round).await?;
        }
        self.executor.round = round;
        self.executor.rma.finish().await?;
        for (role, tensor) in [Role::Fetched, Role::Scratch]
            .into_iter()
            .zip(&mut self.reserved)
        {
            self.executor.workspace.keep(role, tensor.take());
        }
        Ok(())
    }

    async fn reserve(&mut self, role: Role, len: usize) -> Result<()> {
        if len > 0 {
            let is_scratch = usize::from(role == Role::Scratch);
            let tensor = self.executor.workspace.take((self.location, role), len);
            let tensor = self.reserved[is_scratch].insert(tensor.await?);
            self.buffers[[FETCHED, BufferId::Scratch as usize][is_scratch]] = span_of(tensor);
        }
        Ok(())
    }

    fn span(&self, slice: Slice) -> Span {
        let part = self.buffers[slice.buffer as usize].part(slice.start, slice.len);
        part.expect("a slice lies in its buffer")
    }

    async fn claim(&mut self, slice: Slice, writes: bool) -> tensor_transport::Result<*mut u8> {
        let buffer = &self.buffers[slice.buffer as usize];
        (self
            .executor
            .rma
            .claim(buffer, slice.start, slice.len, writes))
        .await?;
        Ok(buffer.as_ptr().wrapping_add(slice.start))
    }

    async fn perform_all(&mut self, round: &Round) -> Result<()> {
        for (position, action) in round.actions.iter().enumerate() {
            if !self.backend.is_host() {
                if let Action::Read { from, to }
                | Action::Copy { from, to }
                | Action::Send { from, to } = *action
                    && self.add_to_batch(from, to).await?
                {
                    continue;
                }
                self.flush_batch()?;
            }
            self.perform(round, position).await?;
        }
        self.flush_batch()
    }

    /// Returns false unless the device can address both ends.
    async fn add_to_batch(&mut self, from: Slice, to: Slice) -> Result<bool> {
        let Some(source) = self.on_device(from, false).await? else {
            return Ok(false);
        };
        let source = source.expose_provenance();
        let Some(target) = self.on_device(to, true).await? else {
            return Ok(false);
        };
        let source = std::ptr::with_exposed_provenance(source);
        if self.batch.conflicts_with(source, target, to.len) {
            self.flush_batch()?;
        }
        if source != target {
            self.batch.push(source, target, to.len);
        }
        if from.rank != self.executor.topology.rank {
            self.batch_sources.push(from);
        }
        Ok(true)
    }

    async fn on_device(&mut self, slice: Slice, writes: bool) -> Result<Option<*mut u8>> {
        Ok(if slice.rank != self.executor.topology.rank {
            self.executor.rma.mapped(slice, writes)?
        } else if self.backend.holds(&self.buffers[slice.buffer as usize]) {
            Some(self.claim(slice, writes).await?)
        } else {
            None
        })
    }

    fn flush_batch(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        // SAFETY: this rank's ends are claimed, no action has come between, the others' lie in
        // leases that allow it, and a copy that conflicts starts a new batch.
        unsafe { self.batch.flush(&self.backend) }?;
        let rma = &mut self.executor.rma;
        Ok((self.batch_sources.drain(..)).try_for_each(|it| rma.check(it))?)
    }

    async fn perform(&mut self, round: &Round, position: usize) -> Result<()> {
        let Executor {
            rma, communicator, ..
        } = self.executor;
        match round.actions[position] {
            Action::Expose(slice, to, is_writable) => {
                let access = is_writable.then(|| match self.operands.access(slice.buffer) {
                    Access::Write(_) if self.executor.lends_revocably => Access::WriteIfRevocable,
                    access => access,
                });
                let (span, access) = (self.span(slice), access.unwrap_or(Access::Read));
                // SAFETY: the buffers outlast the lease. A peer can write after it only to a tensor,
                // which the failure then drops.
                Ok(unsafe { self.executor.rma.expose(to, slice.buffer, span, access) }.await?)
            }
            Action::Check(None) => self.executor.check_call(self.call).await,
            Action::Check(Some(own)) => self.executor.check_parts(self.call, own).await,
            Action::Attach(from, buffer, fetch_len) => Ok(rma
                .attach(from, buffer, fetch_len, self.backend.device())
                .await?),
            Action::Send { from, to } => self.send(from, to, round.has_sequel(position)).await,
            // SAFETY: the buffers outlast the transfers, and every action claims its bytes.
            Action::Recv { from, to } => unsafe {
                let (buffer, is_known) = (&self.buffers[to.buffer as usize], self.operands.has(to));
                if !rma.recv(buffer, from, to, is_known).await? {
                    let place = self.span(to);
                    self.executor.recv_in_messages(from, &place).await?;
                }
                Ok(())
            },
            Action::Read { from, to } => {
                // SAFETY: as for a receive.
                Ok(unsafe { rma.read(&self.buffers[to.buffer as usize], from, to.start) }.await?)
            }
            // SAFETY: as for a receive.
            Action::Fetch(from) => Ok(unsafe { rma.fetch(&self.buffers[FETCHED], from) }.await?),
            Action::Copy { from, to } => {
                let source = self.claim(from, false).await?.addr();
                if source != self.claim(to, true).await?.addr() {
                    let (from, to) = (self.span(from), self.span(to));
                    let mut copier = YieldingCopier::new(&self.executor.communicator);
                    // SAFETY: both are claimed.
                    unsafe { copier.copy(&from, &to) }.await?;
                }
                Ok(())
            }
            Action::Reduce(ref reduce) => self.reduce(reduce, &round.slices).await,
            Action::Signal(to) => Ok(send(communicator, to, tag::SIGNAL, &[], &[]).await?),
            Action::Await(from) => Ok(communicator.recv(from, tag::SIGNAL, |_| ()).await?),
        }
    }

    async fn send(&mut self, from: Slice, to: Slice, sequel: bool) -> Result<()> {
        let buffer = &self.buffers[from.buffer as usize];
        // SAFETY: as for a receive. A send that declines has claimed the bytes.
        unsafe {
            if !self.executor.rma.send(buffer, from, to, sequel).await? {
                let span = self.span(from);
                (self.executor.send_in_messages(&span, from.on(to.rank))).await?;
            }
        }
        Ok(())
    }

    async fn reduce(&mut self, reduce: &Reduce, slices: &[Slice]) -> Result<()> {
        let sources = &slices[reduce.sources.clone()];
        let (own, others) = (
            slices[reduce.targets.start],
            &slices[reduce.targets.clone()][1..],
        );
        // Memory that is exposed for reading can be taken back while it is read, so whatever is
        // made from it must be checked before it goes anywhere.
        let mut is_revocable = false;
        self.executor.pointers.sources.clear();
        for &source in sources {
            let (start, may_end) = match source.rank == own.rank {
                true => (self.claim(source, false).await?, false),
                false => (self.executor.rma.source(&self.buffers[FETCHED], source)).await?,
            };
            self.executor.pointers.sources.push(start);
            is_revocable |= may_end;
        }
        // On a device, only a reduction stores to several targets.
        let is_one_pass = self.backend.is_host() || self.arithmetic.spec.is_some();
        let stores_to_peers = is_one_pass && !is_revocable;
        {
            let result = self.claim(own, true).await?;
            let Executor { rma, pointers, .. } = self.executor;
            pointers.targets.clear();
            pointers.targets.push(result);
            for &target in others.iter().filter(|_| stores_to_peers) {
                pointers.targets.extend(rma.mapped(target, true)?);
            }
        }
        self.compute(reduce, sources)?;
        for &source in sources
            .iter()
            .filter(|it| is_revocable && it.rank != own.rank)
        {
            self.executor.rma.check(source)?;
        }
        for &target in others {
            let is_stored = stores_to_peers && self.executor.rma.mapped(target, true)?.is_some();
            if !is_stored && (self.backend.is_host() || !self.add_to_batch(own, target).await?) {
                self.send(own, target, false).await?;
            }
        }
        self.flush_batch()
    }

    fn compute(&mut self, reduce: &Reduce, slices: &[Slice]) -> Result<()> {
        let backend = &self.executor.workspace.backend(self.location)?;
        let (pointers, elements) = (&mut self.executor.pointers, reduce.elements.clone());
        let sources = self.arithmetic.spec.map(|spec| {
            let (weights, starts) = (&mut pointers.weights, &mut pointers.sources);
            weights.clear();
            weights.extend(slices.iter().filter_map(|it| spec.weights.get(it.rank)));
            let fold = match (reduce.takes, reduce.gives) {
                (Values::Final, Values::Final) => spec.reduction.whole(weights, spec.total),
                (Values::Final, Values::Partial) => spec.reduction.part(weights),
                (Values::Partial, Values::Partial) => spec.reduction.unrounded().of_parts(1),
                (Values::Partial, Values::Final) => spec.reduction.of_parts(spec.total),
            };
            assert!(
                slices
                    .iter()
                    .all(|it| it.len == elements.len() * fold.source_size)
            );
            Sources {
                backend,
                fold,
                starts,
            }
        });
        // SAFETY: the slices lie in their buffers, fetched ones have arrived, stores go only to
        // writable leases, and by the schedule the chunk is this rank's alone for now.
        unsafe {
            match (reduce.gives, sources) {
                (Values::Partial, Some(mut it)) => it.combine(elements.len(), &pointers.targets),
                (_, sources) => {
                    (self.arithmetic.kernel).process(elements, sources, &pointers.targets)
                }
            }
        }
    }
}
