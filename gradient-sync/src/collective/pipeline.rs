//! Works through this rank's shard a chunk at a time: fetch, compute, hand out.
//!
//! Every rank lends its whole operands to every other. What keeps them apart is the order of events
//! for each chunk: only its owner reads the inputs, and only after that does anyone write the
//! result, be it the owner or a rank that the owner has told to pull it.

use std::future::poll_fn;
use std::mem;
use std::ops::Range;
use std::task::Poll;

use tensor_transport::communicator::{Access, Span};

use super::site::{Scratch, Site};
use super::tables::{Delivery, Input, Partner, Pointers, Tables, address, borrow};
use super::{Destination, Job, Operands, Source, Stage, Terms, bytes_of, chunks, tag};
use crate::channel::{Communicator, Exposed, Piece, Window};
use crate::{Error, Result};

/// The bytes of one chunk from all other ranks together. It stays in cache, and is
/// worth a request on TCP.
const ROUND_BYTES: usize = 512 * 1024;
/// The same on a device, where it must outweigh starting a kernel and waiting for it.
const DEVICE_ROUND_BYTES: usize = 8 << 20;
/// Below this, a transfer costs more than its bytes.
const SMALLEST_CHUNK: usize = 32 * 1024;
/// Chunks in flight in each direction: 2 MiB, which covers 400 Gb/s for 40 µs.
const DEPTH: usize = 4;

/// A collective whose operands are lent. Dropping it ends every transfer and lease.
pub(super) struct Pipeline<'a, S> {
    communicator: &'a Communicator,
    job: Job<'a, S>,
    tables: Tables,
    spare: &'a mut Tables,
    scratch: &'a mut Scratch,
    site: Site,
    input: Span,
    output: Span,
    is_input_apart: bool,
    /// The bytes of a chunk of one input.
    chunk_bytes: usize,
    /// The scratch memory, as [`DEPTH`] chunks for each staged input.
    staging: Span,
}

impl<S> Drop for Pipeline<'_, S> {
    fn drop(&mut self) {
        *self.spare = mem::take(&mut self.tables).emptied();
    }
}

pub(super) fn others(communicator: &Communicator) -> impl Iterator<Item = usize> + use<> {
    (communicator.rank() + 1..communicator.size()).chain(0..communicator.rank())
}

impl<'a, S: Stage> Pipeline<'a, S> {
    /// Lends the operands to every other rank.
    pub async fn lend(
        communicator: &'a Communicator,
        (spare, scratch): (&'a mut Tables, &'a mut Scratch),
        mut operands: Operands<'a>,
        job: Job<'a, S>,
    ) -> Result<Self> {
        let (input, output) = operands.spans(communicator, &job)?;
        let site = scratch.site_of(&input)?;
        let round = if site.is_host() {
            ROUND_BYTES
        } else {
            DEVICE_ROUND_BYTES
        };
        let grant = match job.delivers_to(communicator.rank()) {
            true => operands.output.grant(),
            false => Access::Read,
        };
        // Nobody writes an input, but memory that is lent for writing is never taken back.
        let apart = operands
            .input
            .as_mut()
            .map(|it| (tag::INPUTS, input.clone(), it.grant()));
        let offers = [Some((tag::RESULTS, output.clone(), grant)), apart];
        let mut pipeline = Self {
            communicator,
            tables: mem::take(spare),
            spare,
            scratch,
            site,
            input,
            output,
            is_input_apart: operands.input.is_some(),
            chunk_bytes: SMALLEST_CHUNK.max(round / (communicator.size() - 1).next_power_of_two()),
            staging: Span::foreign(std::ptr::null(), 0),
            job,
        };
        others(communicator).for_each(|other| communicator.connect(other));
        for (tag, span, grant) in offers.iter().flatten() {
            for other in others(communicator) {
                // SAFETY: the operands are borrowed for as long as the pipeline lives, whose drop
                // ends the loans. A peer can write after that only to a tensor, which is then dropped.
                let loan = unsafe { communicator.expose(other, *tag, span.clone(), grant.clone()) }
                    .await?;
                pipeline.tables.loans.push(loan);
            }
        }
        Ok(pipeline)
    }

    /// Whether some rank reaches the operand with no copy by this one.
    pub fn is_direct(&self) -> bool {
        self.tables.loans.iter().any(Exposed::is_direct)
    }

    /// Does the job. Every rank must have agreed to the same.
    pub async fn work(mut self) -> Result<()> {
        self.meet_partners().await?;
        let own = self.job.owners.of(self.communicator.rank());
        let own = chunks(own, self.chunk_bytes / self.job.input_element()).enumerate();
        let mut ahead = own.clone();
        for (index, chunk) in ahead.by_ref().take(DEPTH) {
            self.fetch(index, chunk);
        }
        for (index, chunk) in own {
            self.await_inputs().await?;
            self.compute(index, chunk.clone())?;
            if let Some((index, chunk)) = ahead.next() {
                self.fetch(index, chunk);
            }
            self.hand_out(chunk).await?;
            // Peers may be waiting for this process to serve their transfers.
            self.communicator.yield_now().await;
            self.start_pulls()?;
            self.await_deliveries(DEPTH * self.tables.partners.len())
                .await?;
        }
        poll_fn(|_| match self.start_pulls() {
            Ok(false) => Poll::Pending,
            over => Poll::Ready(over),
        })
        .await?;
        self.await_deliveries(0).await?;
        for partner in self.tables.partners.drain(..) {
            partner.output.release()?;
            partner.apart.map(|input| input.release()).transpose()?;
        }
        for loan in &mut self.tables.loans {
            loan.await?;
        }
        Ok(())
    }

    /// Takes every other rank's lease, and decides how to use it from what it allows.
    async fn meet_partners(&mut self) -> Result<()> {
        let Self {
            tables,
            communicator,
            job,
            site,
            ..
        } = self;
        let mut rows = 0..;
        for (index, rank) in others(communicator).enumerate() {
            let output = borrow(communicator, rank, tag::RESULTS, self.output.len()).await?;
            let apart = match self.is_input_apart {
                true => Some(borrow(communicator, rank, tag::INPUTS, self.input.len()).await?),
                false => None,
            };
            let is_mapped = |memory: &Window| site.is_host() && memory.mapping().is_some();
            let input = match job.source {
                _ if !job.reads_from(rank) => Input::Unused,
                Source::Root(_) => Input::Adopted,
                _ if is_mapped(apart.as_ref().unwrap_or(&output)) => Input::Mapped,
                _ => Input::Staged(rows.next().unwrap_or_default()),
            };
            let delivery = match job.source {
                _ if !job.delivers_to(rank) => Delivery::Unused,
                _ if !output.lease().is_writable() => Delivery::Announced,
                Source::Everyone(_) | Source::Nobody if is_mapped(&output) => Delivery::Stored,
                _ => Delivery::Written,
            };
            let pulls = job.delivers_to(communicator.rank()) && !tables.loans[index].is_writable();
            tables.partners.push(Partner {
                unpulled: if pulls {
                    bytes_of(&job.owners.of(rank), job.element)
                } else {
                    0..0
                },
                rank,
                output,
                apart,
                input,
                delivery,
            });
        }

        // Memory that is lent for reading can be taken back while it is read, so whatever is made
        // from it must be checked before it goes anywhere. Memory lent for writing cannot.
        let is_revocable = |partner: &Partner| {
            matches!(partner.input, Input::Mapped) && !partner.source().lease().is_writable()
        };
        if tables.partners.iter().any(is_revocable) {
            let stored = tables
                .partners
                .iter_mut()
                .filter(|p| p.delivery == Delivery::Stored);
            stored.for_each(|partner| partner.delivery = Delivery::Written);
        }
        let staged = rows.start * DEPTH * self.chunk_bytes;
        self.staging = self.scratch.reserve(communicator, site, staged).await?;
        Ok(())
    }

    fn staged_at(&self, row: usize, index: usize) -> usize {
        (row * DEPTH + index % DEPTH) * self.chunk_bytes
    }

    /// Starts to read the inputs of a chunk that are not mapped.
    fn fetch(&mut self, index: usize, chunk: Range<usize>) {
        let chunk = bytes_of(&chunk, self.job.input_element());
        for partner in &self.tables.partners {
            let (span, at) = match partner.input {
                Input::Unused | Input::Mapped => continue,
                Input::Staged(row) => (&self.staging, self.staged_at(row, index)),
                Input::Adopted => (&self.output, chunk.start),
            };
            let piece = Piece::new(at, chunk.start, chunk.len());
            // SAFETY: the chunk that last used this part of the scratch memory has been computed,
            // and a chunk of the result is its owner's alone until it is handed out.
            let fetch = unsafe { partner.source().read(span.clone(), &[piece]) };
            self.tables.fetches.push_back(fetch);
        }
    }

    /// Waits for the oldest chunk's fetches.
    async fn await_inputs(&mut self) -> Result<()> {
        for partner in &self.tables.partners {
            if matches!(partner.input, Input::Staged(_) | Input::Adopted)
                && let Some(fetch) = self.tables.fetches.pop_front()
            {
                fetch.await?;
            }
        }
        Ok(())
    }

    /// Makes a chunk of the result, and checks that its inputs stood throughout.
    fn compute(&mut self, index: usize, chunk: Range<usize>) -> Result<()> {
        let Pointers {
            mut sources,
            mut targets,
        } = mem::take(&mut self.tables.pointers);
        let input_at = chunk.start * self.job.input_element();
        let output_at = chunk.start * self.job.element;
        sources.clear();
        sources.resize(
            self.communicator.size(),
            self.input.as_ptr().wrapping_add(input_at),
        );
        targets.clear();
        if self.job.destination != Destination::Stage {
            targets.push(self.output.as_ptr().wrapping_add(output_at));
        }
        for partner in &self.tables.partners {
            if partner.delivery == Delivery::Stored {
                targets.push(address(&partner.output, output_at));
            }
            sources[partner.rank] = match partner.input {
                Input::Mapped => address(partner.source(), input_at),
                Input::Staged(row) => self
                    .staging
                    .as_ptr()
                    .wrapping_add(self.staged_at(row, index)),
                Input::Unused | Input::Adopted => continue,
            };
        }
        let terms = match self.job.source {
            Source::Everyone(recipe) => Some(Terms {
                site: &self.site,
                fold: recipe.reduction.whole(recipe.weights, recipe.total),
                sources: &mut sources,
            }),
            Source::Root(_) | Source::Nobody => None,
        };
        if !matches!(self.job.source, Source::Root(_)) {
            // SAFETY: every operand is as long as the job says, staged inputs have arrived, stores
            // go only to writable leases, and the chunk is its owner's alone for now.
            unsafe { self.job.stage.process(chunk, terms, &targets) }?;
        }
        self.tables.pointers = Pointers { sources, targets };

        for partner in &self.tables.partners {
            if matches!(partner.input, Input::Mapped) {
                partner.source().check()?;
            }
        }
        Ok(())
    }

    async fn hand_out(&mut self, chunk: Range<usize>) -> Result<()> {
        let chunk = bytes_of(&chunk, self.job.element);
        for partner in &self.tables.partners {
            match partner.delivery {
                Delivery::Unused | Delivery::Stored => {}
                Delivery::Written => {
                    let piece = Piece::new(chunk.start, chunk.start, chunk.len());
                    // SAFETY: the chunk is final, so nothing writes it again.
                    let write = unsafe { partner.output.write(self.output.clone(), &[piece]) };
                    self.tables.deliveries.push_back(write);
                }
                Delivery::Announced => {
                    let end = (chunk.end as u64).to_le_bytes();
                    self.communicator
                        .send(partner.rank, tag::RESULTS, &end, &[])
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// Starts to read what the owners have announced, and says whether that is all there will be.
    fn start_pulls(&mut self) -> Result<bool> {
        let mut is_all = true;
        let number = |letter: &[u8]| letter.try_into().map(u64::from_le_bytes).ok();
        for partner in &mut self.tables.partners {
            let start = partner.unpulled.start;
            while !partner.unpulled.is_empty() {
                let Some(end) = self
                    .communicator
                    .try_recv(partner.rank, tag::RESULTS, number)?
                else {
                    is_all = false;
                    break;
                };
                let allowed = partner.unpulled.start..=partner.unpulled.end;
                let end = end
                    .map(|end| end as usize)
                    .filter(|end| allowed.contains(end));
                partner.unpulled.start = end.ok_or(Error::Garbled { rank: partner.rank })?;
            }
            if partner.unpulled.start > start {
                let piece = Piece::new(start, start, partner.unpulled.start - start);
                // SAFETY: the owner has finished reading these bytes here, and writes none.
                let pull = unsafe { partner.output.read(self.output.clone(), &[piece]) };
                self.tables.deliveries.push_back(pull);
            }
        }
        Ok(is_all)
    }

    /// Waits until at most `left` writes and pulls are in flight.
    async fn await_deliveries(&mut self, left: usize) -> Result<()> {
        while self.tables.deliveries.len() > left
            && let Some(delivery) = self.tables.deliveries.pop_front()
        {
            delivery.await?;
        }
        Ok(())
    }
}
