//! One tensor from rank 0 to rank 1.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Workload;
use crate::cli::bench::buffer::{Buffer, Operand, Place};
use crate::cli::bench::data::{Number, Pattern, check};
use crate::{Group, Peer};

pub struct Transfer<'a, T> {
    group: &'a Group,
    pattern: Pattern<T>,
    /// Ranks above 1 only pass the barriers.
    end: Option<(Peer, Buffer<T>)>,
}

impl<'a, T: Number> Transfer<'a, T> {
    pub fn new(place: &Place<'a>, count: usize) -> Result<Self> {
        let group = place.group;
        let end = match group.rank() {
            rank @ (0 | 1) => Some((group.peer(1 - rank)?, place.buffer(count)?)),
            _ => None,
        };
        Ok(Self {
            group,
            pattern: Pattern::new(1)?,
            end,
        })
    }
}

impl<T: Number> Workload for Transfer<'_, T> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        let Some((_, buffer)) = &mut self.end else {
            return Ok(());
        };
        buffer.write(|values| self.pattern.fill(run, self.group.rank(), values))
    }

    fn time(&mut self, run: usize) -> Result<Duration> {
        let Some((peer, buffer)) = &mut self.end else {
            return Ok(Duration::ZERO);
        };
        let (node, key) = (self.group.transport(), (run as u64, "x"));
        let (operand, sends) = (buffer.operand(), self.group.rank() == 0);
        let start = Instant::now();
        match operand {
            Operand::Slice(values) if sends => node.send_from(*peer, key, &values[..])?,
            Operand::Slice(values) => node.recv_slice(*peer, key, values)?,
            Operand::Tensor(slot) => {
                let operation = match sends {
                    true => node.send(*peer, key, slot.take()?),
                    false => node.recv_into(*peer, key, slot.take()?),
                };
                slot.0 = Some(operation.wait().map_err(crate::Error::from)?);
            }
        }
        Ok(match sends {
            true => start.elapsed(),
            false => Duration::ZERO,
        })
    }

    fn check(&mut self, run: usize) -> Result<()> {
        match &mut self.end {
            Some((_, buffer)) => check(run, buffer.read()?, self.pattern.of_rank(run, 0)),
            None => Ok(()),
        }
    }
}
