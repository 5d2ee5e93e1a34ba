//! Each rank writes its shard, and rank 0 makes them a checkpoint.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use tensor_transport::{DType, Tensor};

use super::core::Core;
use super::layout::{ModelLayout, Parameter, Role};
use super::memory::ServerMemory;
use super::on_disk::DiskCall;
use crate::checkpoint::{
    Draft, GroupEntry, Manifest, ParameterEntry, PieceEntry, ShardEntry, UntrainedEntry, Values,
    shard_path, write_shard,
};
use crate::collective::ServerCall;
use crate::device_slice::DeviceSlice;
use crate::group::CompoundCall;
use crate::{Error, Group, Result};

impl Core {
    pub fn save(&self, folder: &Path) -> Result<()> {
        let memory = self.resting_memory("save")?;
        let Some(membership) = &self.elastic else {
            return self.save_shards(&self.group, folder, memory, &[Role::First], true);
        };
        self.expect_state()?;
        // The shards stay as they are, and a second owner stands in for a first that is lost.
        self.group.retrying(|group| {
            let owners = membership.owners_in(group);
            let lost = owners.lost();
            if !lost.is_empty() {
                return Err(Error::StateLost { ranks: lost });
            }
            let is_own =
                |it: &ModelLayout| owners.of(it.shard).next() == Some((group.rank(), it.role));
            let layouts = memory.shards(&self.layout).map(|(layout, _)| layout);
            let roles = Vec::from_iter(layouts.filter(|it| is_own(it)).map(|it| it.role));
            self.save_shards(group, folder, memory, &roles, owners.are_all_there())
        })
    }

    /// This rank writes its shards in these `roles`. The residuals are kept only if `is_everyone`.
    fn save_shards(
        &self,
        group: &Group,
        folder: &Path,
        memory: &ServerMemory,
        roles: &[Role],
        is_everyone: bool,
    ) -> Result<()> {
        // Those of an earlier loss scale are about to be forgotten.
        let has_residuals =
            self.settings.compresses && self.residual_scale == self.loss_scale && is_everyone;
        let shards = memory
            .shards(&self.layout)
            .filter(|(it, _)| roles.contains(&it.role));
        let shards = Result::<Vec<_>>::from_iter(shards.map(|shard| {
            Ok((
                shard.0.shard,
                self.tensors_of(shard, memory, has_residuals)?,
            ))
        }))?;
        let rank = group.rank();
        let call = CompoundCall::new(group.guard()?, self.signature(ServerCall::Save));
        let mut ranks = DiskCall {
            call: Some(call),
            action: "save",
            rank,
            path: folder,
        };
        let draft = ranks.each(|progress| match rank {
            0 => Draft::begin(folder, progress).map(Some),
            _ => Ok(None),
        })?;
        let mut id = [draft.as_ref().map_or(0, |draft| draft.id)];
        ranks.merge(&mut id)?;

        let mut checksums = vec![0; self.layout.ranks];
        ranks.each(|progress| {
            shards.iter().try_for_each(|(shard, tensors)| {
                checksums[*shard] =
                    write_shard(&shard_path(folder, id[0], *shard), tensors, progress)?;
                Ok(())
            })
        })?;
        ranks.merge(&mut checksums)?;

        let manifest = draft
            .as_ref()
            .map(|it| self.manifest(it, &checksums, has_residuals));
        ranks.each(|progress| match draft.zip(manifest) {
            Some((draft, manifest)) => draft.commit(&manifest, progress),
            None => Ok(()),
        })
    }

    /// The 16-bit weights are left out, since they are the master weights, rounded.
    fn tensors_of<'a>(
        &'a self,
        (layout, state): (&ModelLayout, &'a Tensor),
        memory: &'a ServerMemory,
        has_residuals: bool,
    ) -> Result<HashMap<String, (DType, DeviceSlice<'a>)>> {
        let mut tensors = HashMap::new();
        for parameter @ Parameter { name, own, .. } in &layout.parameters {
            let master = parameter.precision.master;
            if has_residuals {
                let bytes = parameter.slice(&memory.residuals, &parameter.range)?;
                tensors.insert(Values::Residual.name(name), (master, bytes));
            }
            for values in parameter.kept_values().filter(|_| !own.is_empty()) {
                let bytes = match parameter.row_of(values) {
                    Some(row) => DeviceSlice::of(state, parameter.row(row))?,
                    None => parameter.slice(&memory.weights, own)?,
                };
                tensors.insert(values.name(name), (master, bytes));
            }
        }
        for (name, tensor) in self.untrained.iter().filter(|_| layout.shard == 0) {
            let dtype = tensor.layout().dtype();
            tensors.insert(Values::Weights.name(name), (dtype, tensor.slice()?));
        }
        Ok(tensors)
    }

    fn manifest(&self, draft: &Draft, checksums: &[u32], has_residuals: bool) -> Manifest {
        let layout = &self.layout;
        let groups = self.groups.iter().map(|group| GroupEntry {
            name: group.name.clone(),
            learning_rate: group.learning_rate,
        });
        let parameters = layout.parameters.iter().zip(&self.updates);
        let parameters = parameters.map(|(parameter, &updates)| ParameterEntry {
            name: parameter.name.clone(),
            shape: parameter.shape.clone(),
            updates,
            state: parameter.state_names.iter().map(|&it| it.into()).collect(),
        });
        let piece = |parameter, rank| {
            let Range { start, end } = layout.shard_of(parameter, rank);
            (start < end).then_some(PieceEntry {
                parameter,
                start,
                end,
            })
        };
        let indices = 0..layout.parameters.len();
        let shards = (checksums.iter().enumerate()).map(|(rank, &header_crc32)| ShardEntry {
            header_crc32,
            pieces: indices.clone().filter_map(|it| piece(it, rank)).collect(),
        });
        let untrained = self.untrained.iter().map(|(name, tensor)| UntrainedEntry {
            name: name.into(),
            dtype: tensor.layout().dtype().name().into(),
            shape: tensor.layout().shape().into(),
        });
        Manifest {
            id: draft.id,
            replaces: draft.replaces.clone(),
            steps: self.steps,
            dtype: layout.precision.master.name().into(),
            weights_dtype: Some(layout.precision.stored.name().into()),
            loss_scale: self.loss_scale,
            metadata: self.metadata.clone(),
            groups: groups.collect(),
            parameters: parameters.collect(),
            untrained: Some(untrained.collect()),
            has_residuals,
            shards: shards.collect(),
        }
    }
}
