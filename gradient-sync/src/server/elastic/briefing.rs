//! Telling newcomers where the job stands: all of a server but its tensors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::collective::{Call, ServerCall};
use crate::group::{CompoundCall, Tries};
use crate::server::core::Core;
use crate::server::membership::Membership;
use crate::server::settings::Description;
use crate::{Error, Group, ReduceOp, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct Briefing {
    membership: Membership,
    steps: u64,
    updates: Vec<u64>,
    /// How many values the optimizer keeps for each parameter.
    rows: Vec<usize>,
    learning_rates: Vec<f64>,
    loss_scale: f64,
    metadata: BTreeMap<String, String>,
}

impl Briefing {
    /// Gives every rank that of the lowest rank that has a server, if any has.
    pub fn share(group: &Group, own: Option<&Core>) -> Result<Option<Self>> {
        let mut call = CompoundCall::new(group.guard()?, Call::of_server(ServerCall::Admit, 0, 0));
        let mut teller = [own.map_or(group.size(), |_| group.rank()) as u64];
        call.all_reduce(&mut teller, ReduceOp::Min)?;
        let rank = teller[0] as usize;
        if rank >= group.size() {
            return Ok(None);
        }
        let own = own
            .filter(|_| rank == group.rank())
            .and_then(|it| Self::of(it, group));
        let bytes = postcard::to_stdvec(&own).expect("a briefing always serializes");
        postcard::from_bytes(&call.bytes_of_rank(rank, bytes)?).map_err(|_| Error::Garbled { rank })
    }

    fn of(core: &Core, group: &Group) -> Option<Self> {
        Some(Self {
            membership: Membership {
                briefed: group.seats().to_vec(),
                ..core.elastic.clone()?
            },
            steps: core.steps,
            updates: core.updates.clone(),
            rows: rows_of(core),
            learning_rates: core.groups.iter().map(|it| it.learning_rate).collect(),
            loss_scale: core.loss_scale,
            metadata: core.metadata.clone(),
        })
    }

    /// The error describes how the newcomer's server differs.
    pub fn apply(self, core: &mut Core, description: &Description) -> Result<(), String> {
        description.compare(&self.membership.description)?;
        if self.rows != rows_of(core) {
            return Err(
                "the job's optimizers have come to keep more state than those it began with".into(),
            );
        }
        (core.steps, core.updates, core.metadata) = (self.steps, self.updates, self.metadata);
        (core.loss_scale, core.residual_scale) = (self.loss_scale, self.loss_scale);
        for (group, rate) in core.groups.iter_mut().zip(self.learning_rates) {
            group.learning_rate = rate;
        }
        core.elastic = Some(self.membership);
        Ok(())
    }
}

fn rows_of(core: &Core) -> Vec<usize> {
    (core.layout.parameters.iter().map(|it| it.state_names.len())).collect()
}

impl Core {
    /// Whether the group has ranks that know nothing of this server. They would be its last.
    pub(super) fn has_strangers(&self, group: &Group) -> bool {
        let last = group.seats()[group.size() - 1];
        (self.elastic.iter()).any(|it| !it.holders.contains(&last) && !it.briefed.contains(&last))
    }

    /// One try at it.
    pub(super) fn brief(&mut self, tries: &mut Tries, group: &Group) -> Result<()> {
        if tries
            .attempt(group, || Briefing::share(group, Some(self)))?
            .is_some()
        {
            (self.elastic.iter_mut()).for_each(|it| it.briefed = group.seats().to_vec());
        }
        Ok(())
    }
}
