//! What is fixed when a group is made: who talks to whom, and how much rides along.

use super::butterfly::{self, Step};
use super::call::Extremes;
use super::hosts::Hosts;
use crate::channel::Communicator;

pub(crate) struct Route {
    /// This rank's part in every agreement.
    pub(super) steps: Vec<Step>,
    /// Set if large data is reduced in two levels, be they hosts or parts of the flat tree.
    pub(super) hosts: Option<Hosts>,
    is_two_level: bool,
    /// The most bytes that ride along with an agreement, the same on every rank. Above it, leases
    /// cost less.
    pub(super) ride_limit: usize,
}

impl Route {
    /// `host_of` names each rank's host, and `message_limit` holds in every step of every rank.
    pub fn new(rank: usize, host_of: &[u64], message_limit: usize) -> Self {
        let hosts = Hosts::new(rank, host_of);
        let flat = || butterfly::steps(rank, host_of.len()).collect();
        let message_limit = message_limit.max(Communicator::MESSAGE_LIMIT);
        Self {
            steps: hosts.as_ref().map_or_else(flat, Hosts::steps),
            is_two_level: hosts.is_some(),
            hosts: hosts.or_else(|| Hosts::of_flat_tree(rank, host_of.len())),
            ride_limit: 1 << (message_limit - size_of::<Extremes>()).ilog2(),
        }
    }

    pub fn is_two_level(&self) -> bool {
        self.is_two_level
    }

    /// The longest letter that this rank can send in every step, once it has taken them.
    pub fn message_limit(&self, communicator: &Communicator) -> usize {
        let limits = self.steps.iter().filter_map(|&step| match step {
            Step::Tell(to) => Some(communicator.message_limit(to)),
            _ => None,
        });
        limits.min().unwrap_or(Communicator::MESSAGE_LIMIT)
    }
}
