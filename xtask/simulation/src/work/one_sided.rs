//! Exports, batches, paired buffers and publications.

use std::thread::sleep;

use tensor_transport::{Batch, Descriptor, ErrorKind, ExportOptions, Piece, Publication, Tensor};

use super::act::{Manner, Side};
use crate::canaries::Memory;
use crate::os;

const WRITES: usize = 3;
const VERSIONS: usize = 3;

/// Returns the tensor, and whether its holder was the one to end the lease.
fn lend(side: &Side<'_>, tensor: Tensor, options: ExportOptions) -> Option<(Tensor, bool)> {
    let export = side.settle(Some(side.node.export_with(tensor, options)))?;
    side.act.descriptor.get_or_init(|| export.descriptor());
    if let (Manner::Cancel(moment), 0) = (side.manner, side.act.id % 2) {
        sleep(moment);
        return Some((side.wait(export.withdraw())?, false));
    }
    Some((side.finish(export.released())?, true))
}

fn descriptor<'a>(side: &Side<'a>) -> Option<&'a Descriptor> {
    let posted = || side.act.descriptor.get();
    os::wait_until(Some(side.node.timeout()), || posted().is_some());
    side.judge(posted().ok_or("the owner exported nothing"))
}

pub fn export(side: &Side<'_>) -> Option<()> {
    let tensor = side.tensor(&side.act.bytes(0, side.act.len))?;
    side.consume(lend(side, tensor, ExportOptions::new())?.0, 0);
    Some(())
}

pub fn fetch(side: &Side<'_>) -> Option<()> {
    side.consume(side.finish(side.node.fetch(descriptor(side)?))?, 0);
    Some(())
}

pub fn export_for_writing(side: &Side<'_>) -> Option<()> {
    match lend(side, side.zeros()?, ExportOptions::new().writable())? {
        (tensor, true) if side.act.has_begun_to_write.get().is_some() => side.consume(tensor, 0),
        (tensor, _) => side.rank.canaries.reuse(Memory::Pool(tensor), true),
    }
    Some(())
}

/// The whole tensor, back to front.
fn pages(len: usize) -> Batch {
    let page = len / 50 + 1;
    let starts = (0..len).step_by(page).rev();
    Batch::new(starts.map(|at| Piece::new(at, at, page.min(len - at))))
}

pub fn write_and_read_back(side: &Side<'_>) -> Option<()> {
    let (len, bytes) = (side.act.len, side.act.bytes(0, side.act.len));
    let remote = side.wait(side.node.open(descriptor(side)?))?;
    if side.uses_heap {
        side.act.has_begun_to_write.get_or_init(|| ());
        side.on_heap(bytes, |it| remote.write_from(pages(len), &*it), 0)?;
        return side.on_heap(vec![0; len], |it| remote.read_slice(pages(len), it), 0);
    }
    let source = side.tensor(&bytes)?;
    side.act.has_begun_to_write.get_or_init(|| ());
    side.recycle(side.finish(remote.write(pages(len), source))?);
    side.consume(side.finish(remote.read(pages(len), side.zeros()?))?, 0);
    Some(())
}

pub fn grant_and_revoke(side: &Side<'_>) -> Option<()> {
    let options = ExportOptions::new().writable().shared();
    let cache = side.settle(Some(side.node.export_with(side.zeros()?, options)))?;
    let grant = side.judge(cache.grant())?;
    side.act.descriptor.get_or_init(|| grant.descriptor());
    os::wait_until(Some(side.node.timeout()), || {
        side.act.has_begun_to_write.get().is_some()
    });
    side.dawdle();
    side.finish(grant.revoke())?;
    side.judge(cache.write_bytes(0, &side.act.bytes(1, side.act.len)))?;
    side.dawdle();
    side.consume(side.wait(cache.withdraw())?, 1);
    Some(())
}

pub fn write_until_revoked(side: &Side<'_>) -> Option<()> {
    let source = side.tensor(&side.act.bytes(0, side.act.len))?;
    let own = side.node.export_with(source, ExportOptions::new().shared());
    let own = side.settle(Some(own))?;
    let remote = side.wait(side.node.open(descriptor(side)?));
    side.act.has_begun_to_write.get_or_init(|| ());
    let remote = remote?;
    for _ in 0..WRITES {
        match side.end(remote.write_pages(pages(side.act.len), &own)) {
            Some(Err(it)) if matches!(it.kind(), ErrorKind::LeaseEnded) => break,
            result => side.settle(result)?,
        }
    }
    side.consume(side.wait(own.withdraw())?, 0);
    Some(())
}

pub fn take_arrivals(side: &Side<'_>) -> Option<()> {
    let name = side.act.name();
    let buffer = side.settle(Some(side.node.pair(side.peer, &name, side.zeros()?)))?;
    let take = |index| {
        let arrival = loop {
            match side.end(side.node.next_arrival()) {
                // The news of a pair of an earlier round.
                Some(Err(it))
                    if it.to_string().contains("act-") && !it.to_string().contains(&name) => {}
                result => break side.settle(result)?,
            }
        };
        for _ in ["at once", "and when the writer has had time"] {
            side.expect(
                arrival.tensor().as_bytes().expect("it is the host's"),
                index,
            );
            side.dawdle();
        }
        Some(())
    };
    let outcome = (0..WRITES).try_for_each(take);
    side.rank
        .canaries
        .reuse(Memory::Pool(side.wait(buffer.close())?), true);
    outcome
}

pub fn write_paired(side: &Side<'_>) -> Option<()> {
    (0..WRITES).try_for_each(|index| {
        let tensor = side.tensor(&side.act.bytes(index, side.act.len))?;
        let write = side
            .node
            .write_paired(&[side.peer], &side.act.name(), tensor);
        side.recycle(side.finish(write)?);
        Some(())
    })
}

pub fn publish(side: &Side<'_>) -> Option<()> {
    (1..=VERSIONS).try_for_each(|version| {
        let tensor = |index| side.tensor(&side.act.bytes(2 * version + index, side.act.len));
        let publication = Publication::new()
            .tensor("a", tensor(0)?)
            .tensor("b", tensor(1)?);
        side.settle(Some(side.node.publish(&side.act.name(), publication)))?;
        side.dawdle();
        Some(())
    })
}

pub fn follow_versions(side: &Side<'_>) -> Option<()> {
    let mut version = side.wait(side.node.latest(side.peer, &side.act.name()))?;
    loop {
        let number = version.number() as usize;
        match side.end(version.fetch_all()) {
            Some(Err(it))
                if matches!(it.kind(), ErrorKind::Superseded { .. }) && number < VERSIONS => {}
            result => {
                for (index, tensor) in side.settle(result)?.into_iter().enumerate() {
                    side.consume(tensor, 2 * number + index);
                }
            }
        }
        if number == VERSIONS {
            return Some(());
        }
        version = side.wait(version.next())?;
    }
}
