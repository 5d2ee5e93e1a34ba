//! The operations that are measured.

mod collectives;
mod step;
mod transfer;

use std::time::Duration;

use anyhow::Result;

use self::collectives::{InPlace, OutOfPlace};
use self::step::AdamWStep;
use self::transfer::Transfer;
use super::buffer::Place;
use super::data::Number;
use super::{Dtype, Operation};
use crate::{bf16, f16};

/// The three parts of a run, of which only the second is timed.
pub trait Workload {
    fn prepare(&mut self, run: usize) -> Result<()>;

    /// Does the operation. A rank whose time does not count returns zero.
    fn time(&mut self, run: usize) -> Result<Duration>;

    fn check(&mut self, run: usize) -> Result<()>;
}

/// `count` elements are the operation's largest buffer.
pub fn new<'a>(
    operation: Operation,
    dtype: Dtype,
    count: usize,
    place: &Place<'a>,
) -> Result<Box<dyn Workload + 'a>> {
    match (operation, dtype) {
        (Operation::AdamwStep, Dtype::F16) => Ok(Box::new(AdamWStep::<f16>::new(place, count)?)),
        (Operation::AdamwStep, Dtype::Bf16) => Ok(Box::new(AdamWStep::<bf16>::new(place, count)?)),
        (Operation::AdamwStep, _) => Ok(Box::new(AdamWStep::<f32>::new(place, count)?)),
        (_, Dtype::F64) => on_buffers::<f64>(operation, count, place),
        (_, Dtype::F32) => on_buffers::<f32>(operation, count, place),
        (_, Dtype::F16) => on_buffers::<f16>(operation, count, place),
        (_, Dtype::Bf16) => on_buffers::<bf16>(operation, count, place),
        (_, Dtype::I64) => on_buffers::<i64>(operation, count, place),
        (_, Dtype::I32) => on_buffers::<i32>(operation, count, place),
        (_, Dtype::U8) => on_buffers::<u8>(operation, count, place),
    }
}

fn on_buffers<'a, T: Number>(
    operation: Operation,
    count: usize,
    place: &Place<'a>,
) -> Result<Box<dyn Workload + 'a>> {
    use collectives::{Exchange, Update};
    Ok(match operation {
        Operation::Allreduce => Box::new(InPlace::<T>::new(Update::AllReduce, place, count)?),
        Operation::Broadcast => Box::new(InPlace::<T>::new(Update::Broadcast, place, count)?),
        Operation::Allgather => Box::new(OutOfPlace::<T>::new(Exchange::AllGather, place, count)?),
        Operation::Reducescatter => {
            Box::new(OutOfPlace::<T>::new(Exchange::ReduceScatter, place, count)?)
        }
        Operation::Alltoall => Box::new(OutOfPlace::<T>::new(Exchange::AllToAll, place, count)?),
        Operation::Transfer => Box::new(Transfer::<T>::new(place, count)?),
        Operation::AdamwStep => unreachable!("the server has its own buffers"),
    })
}
