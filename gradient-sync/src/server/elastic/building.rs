//! Making an elastic server: with all the other ranks, or as a newcomer among them.

use super::Cargo;
use super::briefing::Briefing;
use crate::collective::{Call, Operand, ServerCall};
use crate::group::CompoundCall;
use crate::server::core::Core;
use crate::server::membership::Membership;
use crate::server::spec::{Prepared, ServerSpec};
use crate::{Error, Failure, Result};

pub(in crate::server) fn build(mut spec: ServerSpec<'_>) -> Result<Core, Failure> {
    let is_root = spec.group.latest().rank() == 0;
    let prepared = match prepare(&mut spec) {
        Ok(prepared) => prepared,
        Err(error) => return Err(Failure::new(error, spec.buffers)),
    };
    let (mut core, memory, shapes) = spec.assemble(prepared);
    core.memory = Some(memory);
    let outcome = match core.was_admitted {
        true => core.rebalance(Cargo::State),
        false => core.retrying(Cargo::State, |core| core.start_from_rank_0(is_root)),
    };
    match outcome {
        Ok(()) => Ok(core),
        Err(error) => {
            let buffers = core.memory.map(|it| it.into_buffers(&core.layout, None));
            Err(shapes.give_back(error, buffers.unwrap_or_default()))
        }
    }
}

fn prepare(spec: &mut ServerSpec<'_>) -> Result<Prepared> {
    let (groups, description) = spec.settle_groups();
    let (group, mut prepared) = (spec.group, spec.prepare(groups, Ok(()), 0));
    if let Some(briefing) = group.retrying(|group| Briefing::share(group, None))? {
        let applied = prepared.and_then(|mut it| {
            it.core.was_admitted = true;
            briefing.apply(&mut it.core, &description).map(|()| it)
        });
        // The job goes on without a newcomer that does not fit.
        let rank = group.latest().rank();
        let applied = applied.map_err(|problem| Error::Build { rank, problem });
        return applied.inspect_err(|error| group.withdraw(error));
    }
    let briefed = group.retrying(|group| {
        let mut call = CompoundCall::new(group.guard()?, Call::of_server(ServerCall::Build, 0, 0));
        let comparison = description.compare_with_rank_0(&mut call)?;
        let own = prepared.as_ref().map_err(String::clone).and(comparison);
        call.on_every_rank(own, |rank, problem| Error::Build { rank, problem })?;
        Ok(group.seats().to_vec())
    })?;
    if let Ok(prepared) = &mut prepared {
        prepared.core.elastic = Some(Membership {
            briefed,
            description,
            ..Membership::default()
        });
    }
    prepared.map_err(|problem| Error::Build {
        rank: group.rank(),
        problem,
    })
}

impl Core {
    /// It makes all the state anew, so it does not matter if some has been lost already.
    /// `is_root` says whether this was rank 0 when the build began.
    fn start_from_rank_0(&mut self, is_root: bool) -> Result<()> {
        let signature = self.signature(ServerCall::Build);
        let mut call = CompoundCall::new(self.group.guard()?, signature);
        // The next rank may have only part of its weights, and none of its own worth training.
        let has_weights = match self.group.rank() == 0 && !is_root {
            true => Err("the process was lost before it had handed out the first weights".into()),
            false => Ok(()),
        };
        call.on_every_rank(has_weights, |rank, problem| Error::Build { rank, problem })?;
        let memory = self.memory.as_mut().ok_or(Error::StepFailed)?;
        for tensor in memory
            .weights
            .iter_mut()
            .chain([&mut self.untrained.buffer])
        {
            call.revocably(async |it| it.broadcast(signature, Operand::of(tensor), 0).await)?;
        }
        (memory.widen_weights(&self.layout, &self.backend))
            .inspect_err(|error| call.abort(error))?;
        self.elastic.iter_mut().for_each(|it| it.lost.clear());
        Ok(())
    }
}
