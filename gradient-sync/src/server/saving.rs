//! Each rank writes its shard, and rank 0 makes them a checkpoint.

use std::collections::HashMap;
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
use crate::disk::Progress;

impl Core {
    pub fn save(&self, folder: &Path) -> Result<()> {
        let tensors = self.own_tensors(self.resting_memory("save")?)?;
        let rank = self.group.rank();
        let mut ranks = DiskCall {
            guard: Some(self.group.guard()?),
            call: self.call(ServerCall::Save),
            rank,
            path: folder,
        };
        let begin = |progress: Progress<'_>| {
            (rank == 0)
                .then(|| Draft::begin(folder, progress))
                .transpose()
        };
        let draft = ranks.each(begin)?;
        let mut id = [draft.as_ref().map_or(0, |draft| draft.id)];
        ranks.merge(&mut id)?;

        let (mut checksums, path) = (vec![0; self.group.size()], shard_path(folder, id[0], rank));
        checksums[rank] = ranks.each(|progress| write_shard(&path, &tensors, progress))?;
        ranks.merge(&mut checksums)?;

        ranks.each(|progress| {
            draft.map_or(Ok(()), |draft| {
                let manifest = self.manifest(&draft, &checksums);
                draft.commit(&manifest, progress)
            })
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
        let (layout, precision) = (&self.layout, self.layout.precision);
        let mut tensors = HashMap::new();
        for parameter @ Parameter { declared, own, .. } in &layout.parameters {
            if let Some(residuals) = memory
                .residuals
                .get(parameter.bucket)
                .filter(|_| self.has_residuals())
            {
                let bytes = DeviceSlice::of(residuals, layout.stored(&parameter.range))?;
                tensors.insert(
                    Values::Residual.name(&declared.name),
                    (precision.master, bytes),
                );
            }
            for (values, row) in self.kept_values(parameter).filter(|_| !own.is_empty()) {
                let bytes = match row {
                    Some(row) => {
                        DeviceSlice::of(&memory.state, parameter.row(precision, row, own))?
                    }
                    None => DeviceSlice::of(&memory.weights[parameter.bucket], layout.stored(own))?,
                };
                tensors.insert(values.name(&declared.name), (precision.master, bytes));
            }
        }
        for (name, layout) in self.untrained.layouts().filter(|_| self.group.rank() == 0) {
            let bytes = self.untrained.get(name)?.slice()?;
            tensors.insert(Values::Weights.name(name), (layout.dtype(), bytes));
        }
        Ok(tensors)
    }

    /// What an owner keeps of a parameter, each with its row in the state if it is there.
    pub fn kept_values(
        &self,
        parameter: &Parameter,
    ) -> impl Iterator<Item = (Values<'static>, Option<usize>)> + use<> {
        let is_mixed = self.layout.precision.is_mixed();
        let state = parameter
            .declared
            .state_names
            .iter()
            .zip(usize::from(is_mixed)..);
        let state = state.map(|(name, row)| (Values::State(name), Some(row)));
        [(Values::Weights, is_mixed.then_some(0))]
            .into_iter()
            .chain(state)
    }

    fn manifest(&self, draft: &Draft, checksums: &[u32]) -> Manifest {
        let layout = &self.layout;
        let groups = self.groups.iter().map(|group| GroupEntry {
            name: group.name.clone(),
            learning_rate: group.learning_rate,
        });
        let parameters = layout.parameters.iter().zip(&self.updates).map(
            |(Parameter { declared, .. }, &updates)| ParameterEntry {
                name: declared.name.clone(),
                shape: declared.shape.clone(),
                updates,
                state: declared
                    .state_names
                    .iter()
                    .map(|&name| name.into())
                    .collect(),
            },
        );
        let pieces_of = |rank| {
            let pieces = (0..layout.parameters.len()).map(|parameter| {
                let range = layout.piece_of(parameter, rank);
                PieceEntry {
                    parameter,
                    start: range.start,
                    end: range.end,
                }
            });
            pieces.filter(|piece| piece.start < piece.end).collect()
        };
        let shards = checksums
            .iter()
            .enumerate()
            .map(|(rank, &header_crc32)| ShardEntry {
                header_crc32,
                pieces: pieces_of(rank),
            });
        let untrained = (self.untrained.layouts()).map(|(name, layout)| UntrainedEntry {
            name: name.into(),
            dtype: layout.dtype().name().into(),
            shape: layout.shape().into(),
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
