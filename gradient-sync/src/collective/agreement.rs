//! The exchange that starts every collective: ranks compare their calls, and small data rides along.

use zerocopy::{FromBytes, IntoBytes};

use super::butterfly::Step;
use super::call::{Call, Extremes};
use super::{Route, tag};
use crate::channel::Communicator;
use crate::kernels::Reduction;
use crate::{Error, Result};

/// The data that travels with an agreement.
pub(super) enum Cargo<'a> {
    Nothing,
    /// A partial result, which ends as that of all ranks.
    Partial(Reduction, &'a mut [u8]),
    /// The root's bytes, here or yet to come.
    Held(&'a [u8]),
    Awaited(&'a mut [u8]),
}

impl Cargo<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Nothing | Self::Awaited(_) => &[],
            Self::Partial(_, bytes) => bytes,
            Self::Held(bytes) => bytes,
        }
    }

    /// Takes in the cargo of a rank that made the same call, or returns false if it does not fit.
    fn take_in(&mut self, theirs: &[u8], step: Step, rank: usize) -> bool {
        match self {
            Self::Nothing => return theirs.is_empty(),
            Self::Held(_) => {}
            Self::Awaited(_) if theirs.is_empty() => {}
            Self::Awaited(ours) | Self::Partial(_, ours) if ours.len() != theirs.len() => {
                return false;
            }
            Self::Awaited(ours) => {
                let ours = std::mem::take(ours);
                ours.copy_from_slice(theirs);
                *self = Self::Held(ours);
            }
            Self::Partial(reduction, ours) => match step {
                Step::Merge(from) => reduction.combine(ours, theirs, from < rank),
                _ => ours.copy_from_slice(theirs),
            },
        }
        true
    }
}

/// Ends once every rank has entered a collective, and fails on all of them unless it is `call`.
pub(super) async fn agree(
    communicator: &Communicator,
    route: &Route,
    call: Call,
    mut cargo: Cargo<'_>,
) -> Result<()> {
    let rank = communicator.rank();
    let mut extremes = Extremes::of(call, rank);
    for &step in &route.steps {
        match step {
            Step::Tell(to) => {
                let head = extremes.as_bytes();
                communicator
                    .send(to, tag::CALLS, head, cargo.bytes())
                    .await?;
            }
            Step::Merge(from) | Step::Adopt(from) => {
                let take_in = |letter: &[u8]| {
                    Extremes::ref_from_prefix(letter).is_ok_and(|(theirs, bytes)| {
                        extremes.merge(theirs);
                        // A rank that knows of a conflict carries on, so that the others learn of it too.
                        !extremes.agree() || cargo.take_in(bytes, step, rank)
                    })
                };
                if !communicator.recv(from, tag::CALLS, take_in).await? {
                    return Err(Error::Garbled { rank: from });
                }
            }
        }
    }
    match extremes.conflict() {
        Some([first, second]) => Err(Error::Mismatch { first, second }),
        None => Ok(()),
    }
}
