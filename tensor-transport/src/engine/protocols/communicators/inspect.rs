//! What a node shows of its communicators.

use super::{CommunicatorMut, Communicators, Slot};
use crate::ErrorKind;
use crate::engine::Map;
use crate::engine::resources::Resources;
use crate::inspection::{Describe, Finding, Member, Roster, Witness};

/// How a communicator appears to whoever looks at the job.
pub(super) struct Listing {
    name: String,
    describe: Describe,
    /// It is higher for one that is listed later.
    order: u64,
    /// Whether another was listed after this one had failed, as when the survivors go on.
    is_superseded: bool,
}

impl Communicators {
    pub fn list(&mut self, slot: Slot, name: String, describe: Describe) {
        let mut order = 0;
        for (_, state) in &mut self.states {
            if let Some(listing) = &mut state.listing {
                listing.is_superseded |= state.calls.is_poisoned();
                order = order.max(listing.order + 1);
            }
        }
        self.states[slot.0].listing = Some(Listing {
            name,
            describe,
            order,
            is_superseded: false,
        });
    }

    /// Those that are shown, oldest first.
    pub fn listed(&self) -> Vec<Slot> {
        let mut listed = Vec::from_iter(self.states.iter().filter_map(|(slot, state)| {
            let listing = state.listing.as_ref().filter(|it| !it.is_superseded)?;
            Some((listing.order, slot))
        }));
        listed.sort_unstable();
        listed.into_iter().map(|(_, slot)| Slot(slot)).collect()
    }

    pub fn witness(&mut self, id: u64, res: &mut Resources) -> Option<Witness> {
        self.get(*self.slots.get(&id)?, res).witness()
    }
}

impl CommunicatorMut<'_> {
    /// `None` unless this rank is in the communicator.
    pub fn witness(&self) -> Option<Witness> {
        let state = &*self.state;
        let mut witness = Witness {
            journal: state.journal.clone()?,
            describe: state.listing.as_ref().map(|it| it.describe),
            links: Default::default(),
            awaited: state.calls.awaited(),
            failure: state.calls.poison().map(|it| it.reason.clone()),
        };
        let others = state.members.iter().filter(|&&it| it != self.res.own);
        for link in others.filter_map(|&it| self.res.links.link_to(it)) {
            if !witness.links.contains(&link) {
                witness.links.push(link);
            }
        }
        Some(witness)
    }

    pub fn roster(&self, job: &str) -> Roster {
        let state = &*self.state;
        let job_ranks = Map::from_iter(self.res.links.job().iter().zip(0..));
        let member = |(rank, peer)| Member {
            job_rank: job_ranks.get(peer).copied(),
            peer: *peer,
            has_left: matches!(state.inboxes.loss_of(rank), Some(ErrorKind::Left)),
        };
        Roster {
            id: state.id,
            name: (state.listing.as_ref()).map_or("communicator".into(), |it| it.name.clone()),
            job: job.into(),
            members: state.members.iter().enumerate().map(member).collect(),
        }
    }

    /// What is known of a rank that has not answered.
    pub(super) fn finding_without_answer(&self, rank: usize) -> Finding {
        match self.state.inboxes.loss_of(rank) {
            None | Some(ErrorKind::Connection(cm_endpoint::Error::Silent(_))) => {
                Finding::Silence(None)
            }
            Some(ErrorKind::Left) => Finding::Left,
            Some(_) => Finding::Gone,
        }
    }
}
