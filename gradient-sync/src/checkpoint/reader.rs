//! Any elements of any tensor of a checkpoint, from whichever shards hold them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tensor_transport::{DType, Layout};

use super::shard::read_checked;
use super::{Manifest, ParameterEntry, Values, shard_path};
use crate::disk::{Progress, Result, Sink, layout_of};
use crate::tensor_file::{TensorFile, is_convertible};

/// Shards that stay open once they have been read from, so that a save cannot take them away.
const OPEN_SHARDS: usize = 64;

#[derive(Debug)]
pub(crate) struct Checkpoint {
    folder: PathBuf,
    pub manifest: Manifest,
    /// The parameters as the server that saved them had them, and then its untrained tensors.
    pub tensors: Vec<(String, Layout)>,
    pub master: DType,
    /// For each tensor, the shards that hold it, each with its elements.
    pieces: Vec<Vec<(usize, Range<usize>)>>,
    shards: HashMap<usize, TensorFile>,
}

impl Checkpoint {
    pub fn open(folder: &Path, manifest: &[u8]) -> Result<Self> {
        let manifest = Manifest::decode(manifest)?;
        let master = dtype_named(&manifest.dtype)?;
        let weights = dtype_named(manifest.weights_dtype.as_ref().unwrap_or(&manifest.dtype))?;
        if !matches!(master, DType::F32 | DType::F64) || !is_convertible(master, weights) {
            return Err(format!("it holds {weights} weights as {master} values"));
        }
        let mut tensors = Vec::new();
        for ParameterEntry { name, shape, .. } in &manifest.parameters {
            tensors.push((name.clone(), layout_of(name, weights, shape)?));
        }
        let mut pieces = vec![Vec::new(); tensors.len()];
        for (rank, shard) in manifest.shards.iter().enumerate() {
            for piece in &shard.pieces {
                pieces[piece.parameter].push((rank, piece.start..piece.end));
            }
        }
        for entry in manifest.untrained.iter().flatten() {
            let layout = layout_of(&entry.name, dtype_named(&entry.dtype)?, &entry.shape)?;
            pieces.push(vec![(0, 0..layout.element_count())]);
            tensors.push((entry.name.clone(), layout));
        }
        Ok(Self {
            folder: folder.into(),
            manifest,
            tensors,
            master,
            pieces,
            shards: HashMap::new(),
        })
    }

    /// The dtype that a tensor's values have in the shards.
    pub fn stored_dtype(&self, tensor: usize) -> DType {
        match tensor < self.manifest.parameters.len() {
            true => self.master,
            false => self.tensors[tensor].1.dtype(),
        }
    }

    /// Gives `sink` some elements of a tensor's weights or state. Only the end shows whether they
    /// were sound.
    pub fn read(
        &mut self,
        values: Values<'_>,
        tensor: usize,
        elements: Range<usize>,
        progress: Progress<'_>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let name = values.name(&self.tensors[tensor].0);
        let label = (name.as_str(), self.stored_dtype(tensor));
        for (rank, held) in self.pieces[tensor].clone() {
            if held.start.max(elements.start) < held.end.min(elements.end) {
                read_checked(self.shard(rank)?, label, [&held, &elements], progress, sink)?;
            }
        }
        Ok(())
    }

    /// Gives `sink` what one rank still owed of a parameter's gradients.
    pub fn read_residual(
        &mut self,
        rank: usize,
        parameter: usize,
        progress: Progress<'_>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let (name, layout) = &self.tensors[parameter];
        let (name, all) = (Values::Residual.name(name), 0..layout.element_count());
        let label = (name.as_str(), self.master);
        read_checked(self.shard(rank)?, label, [&all, &all], progress, sink)
    }

    fn shard(&mut self, rank: usize) -> Result<&TensorFile> {
        let stays_open = self.shards.len() < OPEN_SHARDS;
        Ok(match self.shards.entry(rank) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let entry = self.manifest.shards.get(rank).ok_or("it has no shards")?;
                let path = shard_path(&self.folder, self.manifest.id, rank);
                let file = slot.insert(TensorFile::open(&path, Some(entry.header_crc32))?);
                if !stays_open {
                    file.close();
                }
                file
            }
        })
    }
}

fn dtype_named(name: &str) -> Result<DType> {
    let dtype = DType::ALL.iter().copied().find(|it| it.name() == name);
    dtype.ok_or_else(|| format!("it holds {name:?} values, which is no dtype"))
}
