//! A call of a group beside a stream of sends that lasts until the call is over.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use tensor_transport::{Node, Peer, Result};

use super::collectives::Member;
use crate::verdict;

const LEN: usize = 250_000;
/// So many sends and receives are pending, which keeps the link full.
const DEPTH: usize = 4;
/// A stream that gets this far has starved the call.
const MOST_SENDS: usize = 600;

/// Rank 0 streams to rank 1.
pub fn beside_a_stream(member: &Member<'_>, call: impl FnOnce() -> Option<()>) -> Option<()> {
    let (group, is_over) = (member.group, AtomicBool::new(false));
    let (node, own) = (group.transport(), group.rank());
    let other = member.judge(group.peer(usize::from(own == 0)))?;
    let (outcome, stream) = thread::scope(|scope| {
        let stream = scope.spawn(|| match own {
            0 => send(node, other, &is_over),
            1 => receive(node, other).map(|()| 0),
            _ => Ok(0),
        });
        let outcome = call();
        is_over.store(true, Relaxed);
        (outcome, stream.join().expect("a panic ends the run"))
    });
    if member.judge(stream)? == MOST_SENDS && !member.may_fail && member.rank.job.faults.is_empty()
    {
        verdict::fail("a stream of sends starved a collective");
    }
    verdict::count("calls beside a stream");
    outcome
}

/// Empty tensors end the stream, one for each receive that is pending.
fn send(node: &Node, to: Peer, is_over: &AtomicBool) -> Result<usize> {
    let (mut source, mut pending) = (node.zeros::<u8>([LEN])?, VecDeque::new());
    let mut count = 0;
    while count < MOST_SENDS && !is_over.load(Relaxed) {
        pending.push_back(node.send(to, "stream", source.share()));
        count += 1;
        if pending.len() == DEPTH {
            pending.pop_front().map(|it| it.wait()).transpose()?;
        }
    }
    for _ in 0..DEPTH {
        pending.push_back(node.send(to, "stream", node.zeros::<u8>([0])?));
    }
    (pending.into_iter()).try_for_each(|it| it.wait().map(drop))?;
    Ok(count)
}

fn receive(node: &Node, from: Peer) -> Result<()> {
    let mut pending = VecDeque::from_iter((0..DEPTH).map(|_| node.recv(from, "stream")));
    while let Some(next) = pending.pop_front() {
        if next.wait()?.byte_len() > 0 {
            pending.push_back(node.recv(from, "stream"));
        }
    }
    Ok(())
}
