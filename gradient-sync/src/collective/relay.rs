//! Works through a job in two levels, so that each byte crosses the network once for each host.
//!
//! In round `i`, chunk `i` of every shard takes these steps, and every transfer is a read:
//!
//! 1. On each other host, the owner's agent sums the chunk over that host.
//! 2. The owner fetches those sums.
//! 3. It adds its own host's, and makes the result.
//! 4. Each agent pulls the result.
//! 5. Owners and agents tell their neighbours what they hold.
//! 6. The neighbours pull that.
//!
//! A rank's loop takes each step for a round one older than the step before. So it waits only for
//! what others did in an earlier turn of theirs, and transfers go on while it computes.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use tensor_transport::communicator::{Access, Span};

use super::hosts::Hosts;
use super::site::{Scratch, Site};
use super::tables::{Pointers, borrow, emptied};
use super::{ALIGNMENT, Destination, Job, Operands, Recipe, Source, Stage, Terms, bytes_of, tag};
use crate::Result;
use crate::channel::{Communicator, Exposed, Piece, Transfer, Window};

/// The bytes of one chunk's sums from all hosts together.
const ROUND_BYTES: usize = 512 * 1024;
const SMALLEST_CHUNK: usize = 32 * 1024;
/// An agent's sums for one owner that can be outstanding: from step 1 until step 4 frees the slot.
const SLOTS: usize = 4;
const STEPS: usize = 6;

#[derive(Default)]
pub(super) struct RelayTables {
    /// The transfers of steps 2, 4 and 6.
    moving: [VecDeque<Transfer>; 3],
    /// In the order of [`Hosts::other_neighbours`].
    neighbours_inputs: Vec<Window>,
    neighbours_outputs: Vec<Window>,
    /// In the order of [`Hosts::other_agents`].
    agents_sums: Vec<Window>,
    /// In the order of [`Hosts::own_clients`].
    clients_outputs: Vec<Window>,
    loans: Vec<Exposed>,
    pointers: Pointers,
    neighbours_weights: Vec<f64>,
}

const FETCHES: usize = 0;
const PULLS: usize = 1;
const SHARES: usize = 2;

/// A two-level collective whose operands are lent. Dropping it ends every transfer and lease.
pub(super) struct Relay<'a, S> {
    communicator: &'a Communicator,
    hosts: &'a Hosts,
    job: Job<'a, S>,
    tables: RelayTables,
    spare: &'a mut RelayTables,
    site: Site,
    input: Span,
    output: Span,
    /// In elements.
    chunk_len: usize,
    rounds: usize,
    /// Bytes per element of a sum.
    partial: usize,
    /// Cells of one chunk of sums: one for each host and each neighbour, then each client's slots.
    scratch: Span,
}

impl<S> Drop for Relay<'_, S> {
    fn drop(&mut self) {
        let tables = mem::take(&mut self.tables);
        *self.spare = RelayTables {
            moving: tables.moving.map(|moving| emptied(moving.into()).into()),
            neighbours_inputs: emptied(tables.neighbours_inputs),
            neighbours_outputs: emptied(tables.neighbours_outputs),
            agents_sums: emptied(tables.agents_sums),
            clients_outputs: emptied(tables.clients_outputs),
            loans: emptied(tables.loans),
            pointers: tables.pointers,
            neighbours_weights: tables.neighbours_weights,
        };
    }
}

impl<'a, S: Stage> Relay<'a, S> {
    /// Lends each rank what it is to read. The job has no root.
    pub async fn lend(
        communicator: &'a Communicator,
        hosts: &'a Hosts,
        (spare, scratch): (&'a mut RelayTables, &'a mut Scratch),
        mut operands: Operands<'a>,
        job: Job<'a, S>,
    ) -> Result<Self> {
        let (input, output) = operands.spans(communicator, &job)?;
        let (partial, cells) = match job.source {
            Source::Everyone(recipe) => (
                recipe.reduction.accumulator_size(),
                hosts.agents.len() + hosts.neighbours.len() + hosts.own_clients().len() * SLOTS,
            ),
            _ => (job.element, 0),
        };
        let shards = (0..communicator.size()).map(|rank| job.owners.of(rank).len());
        let longest_shard = shards.max().unwrap_or(0);
        // There are cells for every host, so they must shrink with the shards.
        let chunk_bytes = SMALLEST_CHUNK
            .max(ROUND_BYTES / hosts.agents.len().next_power_of_two())
            .min((longest_shard.max(1) * partial).next_multiple_of(ALIGNMENT));
        let site = scratch.site_of(&input)?;
        let mut relay = Self {
            scratch: scratch
                .reserve(communicator, &site, cells * chunk_bytes)
                .await?,
            site,
            tables: mem::take(spare),
            chunk_len: chunk_bytes / partial,
            rounds: longest_shard.div_ceil(chunk_bytes / partial),
            communicator,
            hosts,
            job,
            spare,
            input,
            output,
            partial,
        };
        let readers = || {
            let readers = hosts.other_neighbours().chain(hosts.other_agents());
            readers.map(|(_, rank)| rank)
        };
        let partners = readers().chain(hosts.own_clients().iter().copied());
        partners.for_each(|rank| communicator.connect(rank));
        if relay.recipe().is_some() {
            for (_, rank) in hosts.other_neighbours() {
                relay
                    .lend_to(rank, tag::INPUTS, relay.input.clone())
                    .await?;
            }
            for (client, &rank) in hosts.own_clients().iter().enumerate() {
                let slots = relay
                    .scratch
                    .part(relay.slot(client, 0), SLOTS * chunk_bytes);
                let slots = slots.expect("the scratch memory has every client's slots");
                relay.lend_to(rank, tag::INPUTS, slots).await?;
            }
        }
        if relay.hands_out() {
            for rank in readers() {
                relay
                    .lend_to(rank, tag::RESULTS, relay.output.clone())
                    .await?;
            }
        }
        Ok(relay)
    }

    async fn lend_to(&mut self, rank: usize, tag: u64, span: Span) -> Result<()> {
        // SAFETY: operands and scratch are borrowed for as long as the relay lives, whose drop ends
        // the loans. An input is overwritten only by its own result, which follows every read of
        // it. Sums and results are read only once announced, and a slot is reused once answered for.
        let loan = unsafe { self.communicator.expose(rank, tag, span, Access::Read) }.await?;
        self.tables.loans.push(loan);
        Ok(())
    }

    pub fn is_direct(&self) -> bool {
        self.tables.loans.iter().any(Exposed::is_direct)
    }

    /// Does the job. Every rank must have agreed to the same.
    pub async fn work(mut self) -> Result<()> {
        self.meet_partners().await?;
        let rounds = self.rounds;
        for turn in 0..rounds + STEPS - 1 {
            let round_of = |step: usize| (turn + 1).checked_sub(step).filter(|&it| it < rounds);
            if let Some(round) = round_of(1) {
                self.sum_for_clients(round).await?;
            }
            // Step 3 comes first, because it empties the cells that step 2 fills.
            if let Some(round) = round_of(3) {
                self.make_result(round).await?;
            }
            if let Some(round) = round_of(2) {
                self.fetch_sums(round).await?;
            }
            if round_of(5).is_some() && self.hands_out() {
                self.finish(PULLS).await?;
                for (_, rank) in self.hosts.other_neighbours() {
                    self.communicator.send(rank, tag::RESULTS, &[], &[]).await?;
                }
            }
            if let Some(round) = round_of(4) {
                self.pull_from_clients(round).await?;
            }
            if let Some(round) = round_of(6).filter(|_| self.hands_out()) {
                self.pull_from_neighbours(round).await?;
            }
            self.communicator.yield_now().await;
        }
        self.finish(SHARES).await?;

        let tables = &mut self.tables;
        let leases = (tables.neighbours_inputs.drain(..))
            .chain(tables.neighbours_outputs.drain(..))
            .chain(tables.agents_sums.drain(..))
            .chain(tables.clients_outputs.drain(..));
        leases.into_iter().try_for_each(Window::release)?;
        for loan in &mut tables.loans {
            loan.await?;
        }
        Ok(())
    }

    async fn meet_partners(&mut self) -> Result<()> {
        let (communicator, hosts) = (self.communicator, self.hosts);
        if let Some(Recipe { weights, .. }) = self.recipe() {
            let own_weights = hosts
                .neighbours
                .iter()
                .filter_map(|&rank| weights.get(rank));
            self.tables.neighbours_weights.clear();
            self.tables.neighbours_weights.extend(own_weights);
            for (_, rank) in hosts.other_neighbours() {
                let input = borrow(communicator, rank, tag::INPUTS, self.input.len()).await?;
                self.tables.neighbours_inputs.push(input);
            }
            for (_, rank) in hosts.other_agents() {
                let sums = borrow(communicator, rank, tag::INPUTS, self.cell(SLOTS)).await?;
                self.tables.agents_sums.push(sums);
            }
        }
        if self.hands_out() {
            for (_, rank) in hosts.other_neighbours() {
                let output = borrow(communicator, rank, tag::RESULTS, self.output.len()).await?;
                self.tables.neighbours_outputs.push(output);
            }
            for &rank in hosts.own_clients() {
                let output = borrow(communicator, rank, tag::RESULTS, self.output.len()).await?;
                self.tables.clients_outputs.push(output);
            }
        }
        Ok(())
    }

    fn recipe(&self) -> Option<Recipe<'a>> {
        match self.job.source {
            Source::Everyone(recipe) => Some(recipe),
            _ => None,
        }
    }

    fn hands_out(&self) -> bool {
        self.job.destination == Destination::Everyone
    }

    fn chunk(&self, owner: usize, round: usize) -> Option<Range<usize>> {
        let shard = self.job.owners.of(owner);
        let start = shard.start + round * self.chunk_len;
        (start < shard.end).then(|| start..shard.end.min(start + self.chunk_len))
    }

    /// Where a cell of the scratch memory starts.
    fn cell(&self, index: usize) -> usize {
        index * self.chunk_len * self.partial
    }

    fn slot(&self, client: usize, round: usize) -> usize {
        let first = self.hosts.agents.len() + self.hosts.neighbours.len();
        self.cell(first + client * SLOTS + round % SLOTS)
    }

    async fn finish(&mut self, step: usize) -> Result<()> {
        while let Some(transfer) = self.tables.moving[step].pop_front() {
            transfer.await?;
        }
        Ok(())
    }

    /// Sums a chunk over this host into the scratch memory at `at`, and checks that its inputs stood.
    async fn sum_on_host(
        &mut self,
        recipe: Recipe<'_>,
        chunk: &Range<usize>,
        at: usize,
    ) -> Result<()> {
        let (hosts, bytes) = (self.hosts, bytes_of(chunk, self.job.input_element()));
        let cell_len = self.cell(1);
        let staged_at = |place| (hosts.agents.len() + place) * cell_len;
        let tables = &mut self.tables;
        let inputs = || hosts.other_neighbours().zip(&tables.neighbours_inputs);
        let mapped = |input: &Window| {
            input
                .mapping()
                .filter(|_| self.site.is_host())
                .map(|it| it.as_ptr())
        };
        let earlier_fetches = tables.moving[FETCHES].len();
        for ((place, _), input) in inputs().filter(|(_, input)| mapped(input).is_none()) {
            let piece = Piece::new(staged_at(place), bytes.start, bytes.len());
            // SAFETY: a neighbour's cell is used only here, and holds a chunk of any input.
            let read = unsafe { input.read(self.scratch.clone(), &[piece]) };
            tables.moving[FETCHES].push_back(read);
        }
        while tables.moving[FETCHES].len() > earlier_fetches
            && let Some(read) = tables.moving[FETCHES].pop_back()
        {
            read.await?;
        }

        let sources = &mut tables.pointers.sources;
        sources.clear();
        sources.resize(
            hosts.neighbours.len(),
            self.input.as_ptr().wrapping_add(bytes.start),
        );
        for ((place, _), input) in inputs() {
            sources[place] = match mapped(input) {
                Some(start) => start.wrapping_add(bytes.start),
                None => self.scratch.as_ptr().wrapping_add(staged_at(place)),
            };
        }
        let fold = recipe.reduction.part(&tables.neighbours_weights);
        // SAFETY: every input is as long as this rank's, staged ones have arrived, and the caller
        // gives a cell that nobody is reading.
        unsafe {
            self.site.fold(
                &fold,
                sources,
                &[self.scratch.as_ptr().wrapping_add(at)],
                chunk.len(),
            )
        }?;
        Ok(tables
            .neighbours_inputs
            .iter()
            .try_for_each(Window::check)?)
    }

    async fn sum_for_clients(&mut self, round: usize) -> Result<()> {
        let Some(recipe) = self.recipe() else {
            return Ok(());
        };
        for (client, &owner) in self.hosts.own_clients().iter().enumerate() {
            if let Some(chunk) = self.chunk(owner, round) {
                self.sum_on_host(recipe, &chunk, self.slot(client, round))
                    .await?;
                self.communicator.send(owner, tag::INPUTS, &[], &[]).await?;
                self.communicator.yield_now().await;
            }
        }
        Ok(())
    }

    async fn fetch_sums(&mut self, round: usize) -> Result<()> {
        let Some(chunk) = self.chunk(self.communicator.rank(), round) else {
            return Ok(());
        };
        for ((host, agent), sums) in self.hosts.other_agents().zip(&self.tables.agents_sums) {
            self.communicator.recv(agent, tag::INPUTS, |_| ()).await?;
            let len = chunk.len() * self.partial;
            let piece = Piece::new(self.cell(host), self.cell(round % SLOTS), len);
            // SAFETY: the result of the round before has been made, so the host's cell is free.
            let fetch = unsafe { sums.read(self.scratch.clone(), &[piece]) };
            self.tables.moving[FETCHES].push_back(fetch);
        }
        Ok(())
    }

    async fn make_result(&mut self, round: usize) -> Result<()> {
        let Some(chunk) = self.chunk(self.communicator.rank(), round) else {
            return Ok(());
        };
        if let Some(recipe) = self.recipe() {
            self.sum_on_host(recipe, &chunk, self.cell(self.hosts.own_host))
                .await?;
            self.finish(FETCHES).await?;
        }
        self.run_stage(chunk)?;
        for (_, agent) in self.hosts.other_agents() {
            self.communicator
                .send(agent, tag::RESULTS, &[], &[])
                .await?;
        }
        Ok(())
    }

    fn run_stage(&mut self, chunk: Range<usize>) -> Result<()> {
        let (recipe, cell_len) = (self.recipe(), self.cell(1));
        let sums = (0..self.hosts.agents.len())
            .map(|host| self.scratch.as_ptr().wrapping_add(host * cell_len));
        let sources = &mut self.tables.pointers.sources;
        sources.clear();
        sources.extend(sums.map(<*mut u8>::cast_const));
        let terms = recipe.map(|recipe| Terms {
            site: &self.site,
            fold: recipe.reduction.of_parts(recipe.total),
            sources,
        });
        let own = self
            .output
            .as_ptr()
            .wrapping_add(chunk.start * self.job.element);
        let own = (self.job.destination != Destination::Stage).then_some(own);
        // SAFETY: every host's sum has arrived, and nobody reads the result before it is announced.
        unsafe { self.job.stage.process(chunk, terms, own.as_slice()) }
    }

    async fn pull_from_clients(&mut self, round: usize) -> Result<()> {
        for (client, &owner) in self.hosts.own_clients().iter().enumerate() {
            if let Some(chunk) = self.chunk(owner, round) {
                self.communicator.recv(owner, tag::RESULTS, |_| ()).await?;
                if let Some(output) = self.tables.clients_outputs.get(client) {
                    let pull = self.pull(output, &chunk);
                    self.tables.moving[PULLS].push_back(pull);
                }
            }
        }
        Ok(())
    }

    async fn pull_from_neighbours(&mut self, round: usize) -> Result<()> {
        self.finish(SHARES).await?;
        for (index, (place, rank)) in self.hosts.other_neighbours().enumerate() {
            self.communicator.recv(rank, tag::RESULTS, |_| ()).await?;
            for &owner in self.hosts.clients[place].iter().chain([&rank]) {
                if let Some(chunk) = self.chunk(owner, round) {
                    let pull = self.pull(&self.tables.neighbours_outputs[index], &chunk);
                    self.tables.moving[SHARES].push_back(pull);
                }
            }
        }
        Ok(())
    }

    /// Starts to copy a chunk of the result that has been announced.
    fn pull(&self, from: &Window, chunk: &Range<usize>) -> Transfer {
        let bytes = bytes_of(chunk, self.job.element);
        let piece = Piece::new(bytes.start, bytes.start, bytes.len());
        // SAFETY: the result exists, so every read of the input under it is over. Each chunk is
        // pulled once, and announced to others only after that.
        unsafe { from.read(self.output.clone(), &[piece]) }
    }
}
