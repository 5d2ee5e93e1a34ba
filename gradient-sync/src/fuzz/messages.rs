//! A group whose messages are changed, dropped and doubled on their way.

use std::time::Duration;

use arbitrary::Unstructured;
use tensor_transport::Link;

use super::assert_printable;
use super::ranks::Ranks;
use crate::collective::NO_HOST;
use crate::{Group, ParameterServer, Parts, ReduceOp, Result, Sgd};

/// In elements: what travels with the check, what goes in messages of its own, and what is exposed.
const LENGTHS: [usize; 4] = [3, 0, 1500, 2100];
/// Two signatures, which come before the payload of a check.
const HEAD: usize = 48;
/// How long a rank waits for a message that may have been dropped, and for one that will come.
const BRIEFLY: Duration = Duration::from_millis(40);
const FOR_LONG: Duration = Duration::from_secs(60);

thread_local! {
    /// Unlike a static, it is dropped at the end, so the sanitizer takes no part of it for a leak.
    static RANKS: Ranks = Ranks::new(4, Link::Shm);
}

/// Takes a group and its calls from the start of the input, and the forgeries from the rest. Every
/// rank must come to an end, and without a forgery, to a good one.
pub fn messages(input: &[u8]) {
    let Some((&[placement, ref calls @ ..], forgeries)) = input.split_first_chunk::<3>() else {
        return;
    };
    let placements: [&[u64]; 4] = [&[NO_HOST; 2], &[NO_HOST; 3], &[1, 1, 2], &[1, 2, 1, 2]];
    let host_of = placements[usize::from(placement) % placements.len()];
    let (mut left, mut passed) = (forgeries.to_vec(), 0);
    let forger = move |message| {
        passed += 1;
        if left
            .first()
            .is_none_or(|wait| passed <= u32::from(wait % 64))
        {
            return vec![message];
        }
        let mut input = Unstructured::new(&left[1..]);
        let forged = forge(&mut input, message).unwrap_or_default();
        (left, passed) = (input.take_rest().to_vec(), 0);
        forged
    };
    let rank = |group: Result<Group>| {
        let group = group?;
        calls.iter().try_for_each(|&it| call(&group, it))
    };
    let timeout = if forgeries.is_empty() {
        FOR_LONG
    } else {
        BRIEFLY
    };
    RANKS.with(|ranks| ranks.forge(forger));
    for result in RANKS.with(|ranks| ranks.run(host_of, timeout, rank)) {
        assert!(result.is_ok() || !forgeries.is_empty(), "{result:?}");
        result.unwrap_or_else(assert_printable);
    }
}

fn forge(input: &mut Unstructured<'_>, mut message: Vec<u8>) -> arbitrary::Result<Vec<Vec<u8>>> {
    let (at, byte) = (usize::from(input.arbitrary::<u8>()?), input.arbitrary()?);
    // Any change to the signatures is a mismatch, so most go after them.
    let start = if message.len() > HEAD { HEAD } else { 0 };
    match input.arbitrary::<u8>()? % 16 {
        0 => return Ok(Vec::new()),
        1 => return Ok(vec![message; 2]),
        2 => message.resize(at, byte),
        3 => message
            .iter_mut()
            .skip(at % HEAD)
            .take(1)
            .for_each(|it| *it = byte),
        4..8 => message[start..].fill(byte),
        _ => (message[start..].iter_mut().skip(at % 16).take(1)).for_each(|it| *it = byte),
    }
    Ok(vec![message])
}

fn call(group: &Group, choice: u8) -> Result<()> {
    let (len, root) = (LENGTHS[usize::from(choice >> 6)], group.size() - 1);
    let (own, all) = (&mut vec![1f32; len], &mut vec![1f32; len * group.size()]);
    match choice % 16 {
        0 => group.barrier(),
        1 => group.broadcast(all, root),
        2 => group.all_reduce(all, ReduceOp::Avg),
        3 => {
            let tensor = group.transport().tensor_from(all, [all.len()])?;
            Ok(group.all_reduce_tensor(tensor, ReduceOp::Sum).map(drop)?)
        }
        4 => group.reduce(all, ReduceOp::Max, root),
        5 => group.reduce_scatter(all, own, Parts::Even, ReduceOp::Sum),
        6 => group.all_gather(own, all, Parts::Even),
        7 => group.scatter(all, own, Parts::Even, root),
        8 => group.all_to_all(&all.clone(), Parts::Even, all, Parts::Even),
        9 => {
            let part = group.split(Some(group.rank() as u32 / 2))?;
            part.map_or(Ok(()), |part| part.barrier())
        }
        _ => train(group, choice),
    }
}

/// The bits of `choice` say which gradients a rank marks, and which checks a step makes.
fn train(group: &Group, choice: u8) -> Result<()> {
    const NAMES: [&str; 2] = ["a", "b"];
    let has = |bit: usize| choice >> bit & 1 == 1;
    let builder = ParameterServer::builder(group).bucket_bytes(16);
    let builder = (NAMES.iter()).fold(builder, |it, &name| it.parameter(name, &[1f32; 4]));
    let builder = builder.optimizer(Sgd::new(0.1)).skip_non_finite(has(7));
    let mut server = builder.always_overlap(true).build()?;
    for step in 0..2 {
        let (_, mut gradients) = server.split()?;
        gradients.set_samples(1 + u64::from(has(6)))?;
        for (index, name) in NAMES.into_iter().enumerate() {
            gradients.set(name, &[1.0; 4])?;
            if has((group.rank() + index + step) % 6) {
                gradients.mark_ready(name)?;
            }
            // The early sums go on meanwhile.
            group.barrier()?;
        }
        server.step()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With three ranks, one takes each result on another's word.
    #[test]
    fn a_result_that_leaves_out_a_ranks_own_part_does_no_harm() {
        const JOIN: u8 = 4;
        const SPLIT: u8 = 5;
        const BUILD: u8 = 32;
        const MARK_READY: u8 = 34;
        let ranks = Ranks::new(3, Link::Shm);
        for (operation, fill, choice) in [
            (JOIN, 0x7f, 6),
            (SPLIT, 0, 9),
            (BUILD, 0x7f, 10),
            (MARK_READY, 0b1011, 15),
        ] {
            let forger = move |mut message: Vec<u8>| {
                if message.first() == Some(&operation) {
                    message[HEAD..].fill(fill);
                }
                vec![message]
            };
            let rank = |group: Result<Group>| call(&group?, choice);
            ranks.forge(forger);
            let timeout = if operation == JOIN {
                FOR_LONG
            } else {
                10 * BRIEFLY
            };
            let results =
                Vec::from_iter((0..8).flat_map(|_| ranks.run(&[NO_HOST; 3], timeout, rank)));
            // No rank needs the message limit that is forged in a join.
            assert_eq!(
                results.iter().all(Result::is_ok),
                operation == JOIN,
                "{results:?}"
            );
        }
    }
}
