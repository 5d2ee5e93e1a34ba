//! A simulated group whose letters are changed, dropped and doubled on their way.

use arbitrary::Unstructured;
use tensor_transport::Node;

use super::assert_printable;
use crate::collective::NO_HOST;
use crate::simulation::{lone_node, simulate_forged};
use crate::{Group, ParameterServer, Parts, ReduceOp, Result, Sgd};

/// In elements: what rides along with an agreement, what goes in letters of its own, and what is lent.
const LENGTHS: [usize; 4] = [3, 0, 1500, 2100];
/// Two claims, which come before the cargo of an agreement.
const HEAD: usize = 48;

thread_local! {
    /// Unlike a static, it is dropped at the end, so the sanitizer takes no part of it for a leak.
    static NODE: Node = lone_node();
}

/// Takes a group and its calls from the start of the input, and the forgeries from the rest. Every
/// rank must come to an end, and without a forgery, to a good one.
pub fn letters(input: &[u8]) {
    let Some((&[placement, ref calls @ ..], forgeries)) = input.split_first_chunk::<3>() else {
        return;
    };
    let placements: [&[u64]; 4] = [&[NO_HOST; 2], &[NO_HOST; 3], &[1, 1, 2], &[1, 2, 1, 2]];
    let host_of = placements[usize::from(placement) % placements.len()];
    let (mut left, mut passed) = (forgeries.to_vec(), 0);
    let forger = move |letter| {
        passed += 1;
        if left
            .first()
            .is_none_or(|wait| passed <= u32::from(wait % 64))
        {
            return vec![letter];
        }
        let mut input = Unstructured::new(&left[1..]);
        let forged = forge(&mut input, letter).unwrap_or_default();
        (left, passed) = (input.take_rest().to_vec(), 0);
        forged
    };
    let rank = |group: Result<Group>| {
        let group = group?;
        calls.iter().try_for_each(|&it| call(&group, it))
    };
    let run =
        |node: &Node| simulate_forged(node, host_of, placement.into(), Box::new(forger), rank);
    for result in NODE.with(run) {
        assert!(result.is_ok() || !forgeries.is_empty(), "{result:?}");
        result.unwrap_or_else(assert_printable);
    }
}

fn forge(input: &mut Unstructured<'_>, mut letter: Vec<u8>) -> arbitrary::Result<Vec<Vec<u8>>> {
    let (at, byte) = (usize::from(input.arbitrary::<u8>()?), input.arbitrary()?);
    // Any change to the claims is a mismatch, so most go after them.
    let start = if letter.len() > HEAD { HEAD } else { 0 };
    match input.arbitrary::<u8>()? % 16 {
        0 => return Ok(Vec::new()),
        1 => return Ok(vec![letter; 2]),
        2 => letter.resize(at, byte),
        3 => letter
            .iter_mut()
            .skip(at % HEAD)
            .take(1)
            .for_each(|it| *it = byte),
        4..8 => letter[start..].fill(byte),
        _ => (letter[start..].iter_mut().skip(at % 16).take(1)).for_each(|it| *it = byte),
    }
    Ok(vec![letter])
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
    let mut server = builder.build()?;
    for step in 0..2 {
        let (_, mut gradients) = server.split()?;
        gradients.set_samples(1 + u64::from(has(6)))?;
        for (index, name) in NAMES.into_iter().enumerate() {
            gradients.set(name, &[1.0; 4])?;
            if has((group.rank() + index + step) % 6) {
                gradients.mark_ready(name)?;
            }
            // A simulated rank's early sums go on only while it waits.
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
        let node = lone_node();
        for (operation, fill, choice) in [
            (JOIN, 0x7f, 6),
            (SPLIT, 0, 9),
            (BUILD, 0x7f, 10),
            (MARK_READY, 0b1011, 15),
        ] {
            let forger = move |mut letter: Vec<u8>| {
                if letter.first() == Some(&operation) {
                    letter[HEAD..].fill(fill);
                }
                vec![letter]
            };
            let rank = |group: Result<Group>| call(&group?, choice);
            let run = |seed| simulate_forged(&node, &[NO_HOST; 3], seed, Box::new(forger), rank);
            let results = Vec::from_iter((0..8).flat_map(run));
            // No rank needs the letter limit that is forged in a join.
            assert_eq!(
                results.iter().all(Result::is_ok),
                operation == JOIN,
                "{results:?}"
            );
        }
    }
}
