//! Averages two arrays on this process's GPU, and lists the NICs that are near it.

use std::process::ExitCode;

use gpu_direct::Gpu;
use gpu_direct::kernels::{DType, ReduceOp, Reduction};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn run() -> gpu_direct::Result<()> {
    let gpu = Gpu::for_local_rank()?;
    let (mut first, mut second) = (gpu.pool().alloc(4)?, gpu.pool().alloc(4)?);
    gpu.upload(&1f32.to_ne_bytes(), &mut first)?;
    gpu.upload(&2f32.to_ne_bytes(), &mut second)?;

    let stream = gpu.stream()?;
    let average = Reduction::new(DType::F32, ReduceOp::Sum).divided_by(2);
    let (sources, targets) = ([first.as_ptr(), second.as_ptr()], [first.as_mut_ptr()]);
    // SAFETY: each buffer holds one `f32`, and is left alone until the stream is idle.
    unsafe { gpu.reduce(stream.as_raw(), &average, &sources, &targets, 1) }?;
    stream.synchronize()?;

    let mut result = [0; 4];
    gpu.download(&first, &mut result)?;
    println!("{gpu:?} says {}", f32::from_ne_bytes(result));
    assert_eq!(f32::from_ne_bytes(result), 1.5);
    match gpu.nics() {
        Ok(nics) => println!("its NICs, nearest first: {nics:?}"),
        Err(error) => println!("{error}"),
    }
    Ok(())
}
