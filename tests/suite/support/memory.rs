//! The ways to hand a buffer to a collective. Each takes another path through the library.

use tensorverbs::{Element, Group, ReduceOp, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Heap,
    PoolSlice,
    Tensor,
    /// Each rank takes one of the others, by its number plus this.
    Mixed(usize),
}

impl Memory {
    pub const ALL: [Self; 5] = [
        Self::Heap,
        Self::PoolSlice,
        Self::Tensor,
        Self::Mixed(0),
        Self::Mixed(1),
    ];

    pub fn all_reduce<T: Element>(
        self,
        group: &Group,
        values: &[T],
        op: ReduceOp,
    ) -> Result<Vec<T>> {
        self.apply(
            group,
            values,
            |slice| group.all_reduce(slice, op),
            |tensor| Ok(group.all_reduce_tensor(tensor, op)?),
        )
    }

    pub fn broadcast<T: Element>(self, group: &Group, values: &[T], root: usize) -> Result<Vec<T>> {
        self.apply(
            group,
            values,
            |slice| group.broadcast(slice, root),
            |tensor| Ok(group.broadcast_tensor(tensor, root)?),
        )
    }

    fn apply<T: Element>(
        self,
        group: &Group,
        values: &[T],
        on_slice: impl FnOnce(&mut [T]) -> Result<()>,
        on_tensor: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Vec<T>> {
        let in_pool = || group.transport().tensor_from(values, [values.len()]);
        match self {
            Self::Heap => {
                let mut values = values.to_vec();
                on_slice(&mut values)?;
                Ok(values)
            }
            Self::PoolSlice => {
                let mut tensor = in_pool()?;
                on_slice(tensor.as_mut_slice()?)?;
                Ok(tensor.as_slice()?.to_vec())
            }
            Self::Tensor => Ok(on_tensor(in_pool()?)?.as_slice()?.to_vec()),
            Self::Mixed(shift) => {
                Self::ALL[(group.rank() + shift) % 3].apply(group, values, on_slice, on_tensor)
            }
        }
    }
}
