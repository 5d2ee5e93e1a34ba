//! The action that reads many sources and stores to many targets in one pass.

use super::{Run, part, whole};
use crate::Result;
use crate::collective::exec::Sources;
use crate::collective::schedule::{Reduce, Slice, Values};

#[derive(Default)]
pub(super) struct Pointers {
    sources: Vec<*const u8>,
    targets: Vec<*mut u8>,
    weights: Vec<f64>,
}

// SAFETY: the lists are filled anew for each action, with memory that any thread may use.
unsafe impl Send for Pointers {}

impl Run<'_> {
    pub(super) async fn reduce(&mut self, action: &Reduce, slices: &[Slice]) -> Result<()> {
        let (sources, targets) = (
            &slices[action.sources.clone()],
            &slices[action.targets.clone()],
        );
        let (own, others) = (targets[0], &targets[1..]);
        // Memory that is exposed for reading can be taken back while it is read, so whatever is
        // made from it must be checked before it goes anywhere.
        let is_revocable = self.find_sources(sources).await?;
        let result = self.local(own);
        self.claim(&result, true).await?;
        self.executor.tables.pointers.targets.clear();
        self.executor.tables.pointers.targets.push(result.as_ptr());
        let is_stored = |run: &mut Self, target| {
            let attached = run.attached(target);
            !is_revocable && attached.ring.is_none() && attached.window.lease().is_writable()
        };
        for &target in others {
            if is_stored(self, target) {
                let address = self.mapped(target)?;
                self.executor.tables.pointers.targets.push(address);
            }
        }
        self.compute(action, sources)?;
        for &source in sources.iter().filter(|_| is_revocable) {
            if source.rank != self.executor.topology.rank {
                self.attached(source).window.check()?;
            }
        }
        for &target in others {
            if !is_stored(self, target) {
                self.send(own, target, false).await?;
            }
        }
        Ok(())
    }

    /// Waits for them, and says whether any can be revoked while it is read.
    async fn find_sources(&mut self, sources: &[Slice]) -> Result<bool> {
        let mut is_revocable = false;
        self.executor.tables.pointers.sources.clear();
        for &source in sources {
            let span = if source.rank == self.executor.topology.rank {
                self.local(source)
            } else if let Some(ring) = &mut self.attached(source).ring {
                let slot = ring.slot(ring.reduced, source.len);
                ring.reduced += 1;
                part(&whole(&self.fetched), slot)
            } else {
                is_revocable |= !self.window(source)?.lease().is_writable();
                let address = self.mapped(source)?;
                self.executor.tables.pointers.sources.push(address);
                continue;
            };
            self.claim(&span, false).await?;
            self.executor.tables.pointers.sources.push(span.as_ptr());
        }
        Ok(is_revocable)
    }

    fn mapped(&mut self, slice: Slice) -> Result<*mut u8> {
        let mapping = self.window(slice)?.mapping().expect("it has no ring");
        Ok(mapping.as_ptr().wrapping_add(slice.start))
    }

    fn compute(&mut self, action: &Reduce, slices: &[Slice]) -> Result<()> {
        let backend = self.executor.workspace.backend(self.operands.location())?;
        let Pointers {
            sources,
            targets,
            weights,
        } = &mut self.executor.tables.pointers;
        let sources = self.arithmetic.spec.map(|spec| {
            weights.clear();
            weights.extend(slices.iter().filter_map(|it| spec.weights.get(it.rank)));
            let fold = match (action.takes, action.gives) {
                (Values::Final, Values::Final) => spec.reduction.whole(weights, spec.total),
                (Values::Final, Values::Partial) => spec.reduction.part(weights),
                (Values::Partial, Values::Partial) => spec.reduction.unrounded().of_parts(1),
                (Values::Partial, Values::Final) => spec.reduction.of_parts(spec.total),
            };
            let len = action.elements.len() * fold.source_size;
            assert!(
                slices.iter().all(|it| it.len == len),
                "sources hold the elements"
            );
            Sources {
                backend: &backend,
                fold,
                starts: sources,
            }
        });
        // SAFETY: the slices lie in their buffers, fetched ones have arrived, stores go only to
        // writable leases, and by the schedule the chunk is this rank's alone for now.
        unsafe {
            match (action.gives, sources) {
                (Values::Partial, Some(mut sources)) => {
                    sources.combine(action.elements.len(), targets)
                }
                (_, sources) => {
                    (self.arithmetic.kernel).process(action.elements.clone(), sources, targets)
                }
            }
        }
    }
}
