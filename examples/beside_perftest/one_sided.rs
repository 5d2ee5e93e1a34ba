//! Our side of the comparison: reads or writes of an exported pool tensor, several at a time.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tensorverbs::tensor_transport::{Batch, Descriptor, ExportOptions, Piece, Remote};
use tensorverbs::{Group, Tensor};

use crate::{Direction, MIB, Run};

/// Each operation in flight owns its tensor, so it has a slot of its own at each end.
fn slots(run: Run) -> usize {
    (8 * MIB / run.bytes).clamp(2, 128).min(run.count)
}

/// What a slot's source holds. No byte is zero, as all of a destination's are at first.
fn contents(run: Run, round: usize, slot: usize) -> Vec<u8> {
    let mut bytes = vec![0; run.bytes];
    fastrand::Rng::with_seed((round << 32 | slot) as u64).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte |= 1);
    bytes
}

/// Bytes a second, on rank 1.
pub fn measure(group: &Group, run: Run, round: usize) -> Result<Option<f64>> {
    let is_source = (group.rank() == 0) == matches!(run.direction, Direction::Read);
    let expected = Vec::from_iter((0..slots(run)).map(|slot| contents(run, round, slot))).concat();
    let mut memory = group.transport().zeros::<u8>([expected.len()])?;
    if is_source {
        memory.as_bytes_mut()?.copy_from_slice(&expected);
    }
    let (memory, rate) = match group.rank() {
        0 => (lend(group, memory)?, None),
        _ => drive(group, run, memory).map(|(memory, rate)| (memory, Some(rate)))?,
    };
    ensure!(memory.as_bytes()? == expected, "the bytes are wrong");
    group.barrier()?;
    Ok(rate)
}

fn lend(group: &Group, memory: Tensor) -> Result<Tensor> {
    let node = group.transport();
    let export = node.export_with(memory, ExportOptions::new().writable())?;
    (node.notify(group.peer(1)?, &export.descriptor().to_bytes())).wait()?;
    Ok(export.released().wait()?)
}

fn drive(group: &Group, run: Run, memory: Tensor) -> Result<(Tensor, f64)> {
    let (node, owner) = (group.transport(), group.peer(0)?);
    let descriptor = Descriptor::from_bytes(node.next_notice().wait()?.bytes())?;
    let remote = node.open(&descriptor).wait()?;
    // The first use registers the memory, which perftest also does before its clock starts.
    let memory = match run.direction {
        Direction::Read => remote.read(Batch::new([Piece::new(0, 0, 1)]), memory),
        Direction::Write => remote.write(Batch::new([Piece::new(0, 0, 1)]), memory),
    };
    let slots = memory.wait()?.split(&vec![run.bytes; slots(run)])?;

    let report = || node.report(owner).context("the owner is not connected");
    let before = report()?;
    ensure!(before.rails == 1, "name one port, as in mlx5_0:1");
    let start = Instant::now();
    let slots = stream(&remote, run, slots)?;
    let seconds = start.elapsed().as_secs_f64();

    let (after, total) = (report()?, run.bytes * run.count);
    let moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received;
    ensure!(moved == total as u64, "{moved} bytes moved, not {total}");
    ensure!(after.copied_bytes == before.copied_bytes, "it was staged");
    Ok((Tensor::join(slots)?, total as f64 / seconds))
}

/// Keeps every slot busy until the run's operations have all started, and waits for the last.
fn stream(remote: &Remote, run: Run, slots: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let start = |(slot, tensor): (usize, Tensor)| {
        let batch = Batch::new([Piece::new(0, slot * run.bytes, run.bytes)]);
        match run.direction {
            Direction::Read => (slot, remote.read(batch, tensor)),
            Direction::Write => (slot, remote.write(batch, tensor)),
        }
    };
    let mut in_flight = VecDeque::from_iter(slots.into_iter().enumerate().map(start));
    for _ in in_flight.len()..run.count {
        let (slot, oldest) = in_flight.pop_front().expect("there are slots");
        in_flight.push_back(start((slot, oldest.wait()?)));
    }
    in_flight.make_contiguous().sort_by_key(|(slot, _)| *slot);
    let ended = in_flight.into_iter().map(|(_, operation)| operation.wait());
    Ok(ended.collect::<Result<_, _>>()?)
}
