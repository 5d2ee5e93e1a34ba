//! Sends and receives.

use super::act::Side;
use crate::rank::expect_same;
use crate::verdict;

const BURST: usize = 80;

fn key(side: &Side<'_>) -> (u64, &'static str) {
    (side.act.id as u64, "x")
}

pub fn send(side: &Side<'_>) -> Option<()> {
    let (node, bytes) = (&side.node, side.act.bytes(0, side.act.len));
    if side.uses_heap {
        return side.on_heap(bytes, |it| node.send_from(side.peer, key(side), &*it), 0);
    }
    let tensor = side.finish(node.send(side.peer, key(side), side.tensor(&bytes)?))?;
    side.consume(tensor, 0);
    Some(())
}

pub fn receive(side: &Side<'_>) -> Option<()> {
    let (node, len) = (&side.node, side.act.len);
    if side.uses_heap {
        return side.on_heap(
            vec![0; len],
            |it| node.recv_slice(side.peer, key(side), it),
            0,
        );
    }
    let tensor = side.finish(match side.act.id % 2 {
        0 => node.recv(side.peer, key(side)),
        _ => node.recv_into(side.peer, key(side), side.zeros()?),
    })?;
    side.consume(tensor, 0);
    Some(())
}

/// Its first byte is its number.
fn part_of_burst(side: &Side<'_>, index: usize) -> Vec<u8> {
    let len = if index.is_multiple_of(4) {
        side.act.len.min(20_000)
    } else {
        index
    };
    let mut bytes = side.act.bytes(index, len + 1);
    bytes[0] = index as u8;
    bytes
}

pub fn send_burst(side: &Side<'_>) -> Option<()> {
    let start = |index| {
        let tensor = side.tensor(&part_of_burst(side, index))?;
        Some(side.node.send(side.peer, key(side), tensor))
    };
    for send in Vec::from_iter((0..BURST).map_while(start)) {
        side.recycle(side.finish(send)?);
    }
    Some(())
}

pub fn receive_burst(side: &Side<'_>) -> Option<()> {
    let mut next = 0;
    for receive in Vec::from_iter((0..BURST).map(|_| side.node.recv(side.peer, key(side)))) {
        let tensor = side.finish(receive)?;
        let bytes = tensor.as_bytes().expect("it is the host's");
        let index = usize::from(bytes[0]);
        // A send that has failed leaves a gap.
        if index < next || (index > next && !side.is_excused()) {
            verdict::fail(format_args!(
                "send {index} came in the place of send {next}"
            ));
        }
        expect_same(side.act.name(), bytes, &part_of_burst(side, index));
        next = index + 1;
    }
    Some(())
}
