//! Where a rank's operands are, and so where its arithmetic runs.

use std::sync::Arc;

use tensor_transport::communicator::Span;
use tensor_transport::{Location, Node, Pool, Tensor};

use crate::Result;
use crate::channel::Communicator;
use crate::kernels::{Accelerator, Fold};

#[derive(Clone)]
pub(crate) enum Site {
    Host,
    Device(Arc<Accelerator>),
}

impl Site {
    pub fn at(location: Location) -> Result<Self> {
        Ok(match location {
            Location::Device(id) => Self::Device(Arc::new(Accelerator::new(id)?)),
            _ => Self::Host,
        })
    }

    pub fn is_host(&self) -> bool {
        matches!(self, Self::Host)
    }

    fn location(&self) -> Location {
        match self {
            Self::Host => Location::Host,
            Self::Device(accelerator) => Location::Device(accelerator.id()),
        }
    }

    pub fn holds(&self, span: &Span) -> bool {
        location_of(span) == self.location()
    }

    pub fn pool<'a>(&'a self, node: &'a Node) -> &'a Pool {
        match self {
            Self::Host => node.pool(),
            Self::Device(accelerator) => accelerator.pool(),
        }
    }

    /// So many bytes, which hold anything.
    pub async fn allocate(&self, communicator: &Communicator, len: usize) -> Result<Tensor> {
        Ok(communicator
            .allocate(self.pool(communicator.node()), len)
            .await?)
    }

    /// Returns once the targets hold the result.
    ///
    /// # Safety
    /// As [`Fold::run`], with all the memory at this site.
    pub unsafe fn fold(
        &self,
        fold: &Fold<'_>,
        sources: &[*const u8],
        targets: &[*mut u8],
        count: usize,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Host => fold.run(sources, targets, count),
                Self::Device(accelerator) => accelerator.fold(fold, sources, targets, count)?,
            }
        }
        Ok(())
    }
}

fn location_of(span: &Span) -> Location {
    span.device()
        .map_or(Location::Host, |device| Location::Device(device.id()))
}

/// The sites that a group's collectives have met, each with memory for chunks on their way.
#[derive(Default)]
pub(super) struct Scratch(Vec<(Site, Option<Tensor>)>);

impl Scratch {
    fn entry(&mut self, location: Location) -> Result<&mut (Site, Option<Tensor>)> {
        let known = self
            .0
            .iter()
            .position(|(site, _)| site.location() == location);
        let index = known.unwrap_or(self.0.len());
        if known.is_none() {
            self.0.push((Site::at(location)?, None));
        }
        Ok(&mut self.0[index])
    }

    pub fn site_of(&mut self, span: &Span) -> Result<Site> {
        Ok(self.entry(location_of(span))?.0.clone())
    }

    pub async fn reserve(
        &mut self,
        communicator: &Communicator,
        site: &Site,
        len: usize,
    ) -> Result<Span> {
        if len == 0 {
            return Ok(Span::foreign(std::ptr::null(), 0));
        }
        let (site, slot) = self.entry(site.location())?;
        let tensor = match slot.take().filter(|tensor| tensor.byte_len() >= len) {
            Some(tensor) => tensor,
            None => site.allocate(communicator, len).await?,
        };
        Ok(tensor_transport::communicator::span_of(slot.insert(tensor)))
    }
}
