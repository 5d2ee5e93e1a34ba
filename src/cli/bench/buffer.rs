//! Elements in one kind of memory.

use anyhow::{Context, Result};

use super::Memory;
use super::data::Number;
use crate::{Gpu, Group, Node, Tensor};

/// Where buffers are put.
pub struct Place<'a> {
    pub group: &'a Group,
    pub memory: Memory,
    pub gpu: Option<&'a Gpu>,
    /// How many elements lie between the start of an allocation and its buffer.
    pub offset: usize,
}

impl Place<'_> {
    pub fn buffer<T: Number>(&self, count: usize) -> Result<Buffer<T>> {
        let (host, total) = (self.group.transport(), count.saturating_add(self.offset));
        let tensor = |node: &Node| -> Result<Slot> {
            let whole = node.zeros::<T>([total])?;
            Ok(Slot(match self.offset {
                0 => Some(whole),
                offset => whole.split(&[offset, count])?.pop(),
            }))
        };
        Ok(match (self.gpu, self.memory) {
            (Some(gpu), _) => Buffer::Tensor {
                slot: tensor(&host.with_pool(gpu.pool()))?,
                mirror: Some(host.zeros::<T>([count])?),
            },
            (None, Memory::Heap) => Buffer::Heap {
                values: filled(total, T::whole(0))?,
                offset: self.offset,
            },
            (None, _) => Buffer::Tensor {
                slot: tensor(host)?,
                mirror: None,
            },
        })
    }
}

pub fn filled<T: Clone>(count: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    (values.try_reserve_exact(count)).with_context(|| format!("no room for {count} elements"))?;
    values.resize(count, value);
    Ok(values)
}

/// Empty while the library has the tensor, and after it has failed.
pub struct Slot(pub Option<Tensor>);

impl Slot {
    const LOST: &str = "the tensor was lost in an earlier failure";

    pub fn take(&mut self) -> Result<Tensor> {
        self.0.take().context(Self::LOST)
    }

    fn get(&mut self) -> Result<&mut Tensor> {
        self.0.as_mut().context(Self::LOST)
    }
}

#[expect(clippy::large_enum_variant, reason = "there are two at most")]
pub enum Buffer<T> {
    Heap {
        values: Vec<T>,
        offset: usize,
    },
    Tensor {
        slot: Slot,
        /// The host's copy of a tensor that is on a GPU.
        mirror: Option<Tensor>,
    },
}

/// A buffer as the library takes it.
pub enum Operand<'a, T> {
    Slice(&'a mut [T]),
    Tensor(&'a mut Slot),
}

impl<T: Number> Buffer<T> {
    pub fn operand(&mut self) -> Operand<'_, T> {
        match self {
            Self::Heap { values, offset } => Operand::Slice(&mut values[*offset..]),
            Self::Tensor { slot, .. } => Operand::Tensor(slot),
        }
    }

    pub fn write(&mut self, fill: impl FnOnce(&mut [T])) -> Result<()> {
        match self {
            Self::Heap { values, offset } => fill(&mut values[*offset..]),
            Self::Tensor { slot, mirror: None } => fill(slot.get()?.as_mut_slice()?),
            Self::Tensor {
                slot,
                mirror: Some(mirror),
            } => {
                fill(mirror.as_mut_slice()?);
                slot.get()?.copy_from(mirror)?;
            }
        }
        Ok(())
    }

    pub fn read(&mut self) -> Result<&[T]> {
        Ok(match self {
            Self::Heap { values, offset } => &values[*offset..],
            Self::Tensor { slot, mirror: None } => slot.get()?.as_slice()?,
            Self::Tensor {
                slot,
                mirror: Some(mirror),
            } => {
                mirror.copy_from(slot.get()?)?;
                mirror.as_slice()?
            }
        })
    }
}
