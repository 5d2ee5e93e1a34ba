//! Each rank writes its shard, and rank 0 makes them a checkpoint.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use tensor_transport::DType;

use super::core::Core;
use super::layout::Parameter;
use super::memory::ServerMemory;
use super::on_disk::DiskCall;
use crate::Result;
use crate::checkpoint::{
    Draft, GroupEntry, Manifest, ParameterEntry, PieceEntry, ShardEntry, UntrainedEntry, Values,
    shard_path, write_shard,
};
use crate::collective::ServerCall;
use crate::device_slice::DeviceSlice;
use crate::group::CompoundCall;

impl Core {
    pub fn save(&self, folder: &Path) -> Result<()> {
        let tensors = self.own_tensors(self.resting_memory("save")?)?;
        let rank = self.group.rank();
        let call = CompoundCall::new(self.group.guard()?, self.signature(ServerCall::Save));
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

        let (mut checksums, path) = (vec![0; self.group.size()], shard_path(folder, id[0], rank));
        checksums[rank] = ranks.each(|progress| write_shard(&path, &tensors, progress))?;
        ranks.merge(&mut checksums)?;

        let manifest = draft.as_ref().map(|it| self.manifest(it, &checksums));
        ranks.each(|progress| match draft.zip(manifest) {
            Some((draft, manifest)) => draft.commit(&manifest, progress),
            None => Ok(()),
        })
    }

    /// Those of an earlier loss scale are about to be forgotten.
    fn has_residuals(&self) -> bool {
        self.settings.compresses && self.residual_scale == self.loss_scale
    }

    /// The 16-bit weights are left out, since they are the master weights, rounded.
    fn own_tensors<'a>(
        &'a self,
        memory: &'a ServerMemory,
    ) -> Result<HashMap<String, (DType, DeviceSlice<'a>)>> {
        let mut tensors = HashMap::new();
        for parameter @ Parameter { name, own, .. } in &self.layout.parameters {
            let master = parameter.precision.master;
            if self.has_residuals() {
                let bytes = parameter.slice(&memory.residuals, &parameter.range)?;
                tensors.insert(Values::Residual.name(name), (master, bytes));
            }
            for values in parameter.kept_values().filter(|_| !own.is_empty()) {
                let bytes = match parameter.row_of(values) {
                    Some(row) => DeviceSlice::of(&memory.state, parameter.row(row))?,
                    None => parameter.slice(&memory.weights, own)?,
                };
                tensors.insert(values.name(name), (master, bytes));
            }
        }
        for (name, tensor) in self.untrained.iter().filter(|_| self.group.rank() == 0) {
            let dtype = tensor.layout().dtype();
            tensors.insert(Values::Weights.name(name), (dtype, tensor.slice()?));
        }
        Ok(tensors)
    }

    fn manifest(&self, draft: &Draft, checksums: &[u32]) -> Manifest {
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
            has_residuals: self.has_residuals(),
            shards: shards.collect(),
        }
    }
}
