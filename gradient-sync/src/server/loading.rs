//! Each rank reads what it owns of a checkpoint or a model: once to check, and once to keep.

use std::ops::Range;
use std::path::Path;

use tensor_transport::DType;

use super::core::{Core, Phase};
use super::layout::shared;
use super::matching::Unmatched;
use super::memory::ServerMemory;
use super::on_disk::{DiskCall, refusal};
use crate::checkpoint::{Manifest, Values, manifest_if_checkpoint, read_manifest};
use crate::collective::{ServerCall, bytes_of};
use crate::device_slice::DeviceSliceMut;
use crate::disk::{self, Progress};
use crate::model::{ModelReader, convert};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Everything,
    /// The rest starts afresh.
    Weights,
    /// The same, of only those tensors that both sides have.
    MatchingWeights,
}

/// A model that fits the server.
struct Found {
    model: ModelReader,
    unmatched: Unmatched,
    scope: Scope,
    /// Whether this rank reads all the weights, for want of others to hand them out.
    is_alone: bool,
}

/// Some master values of a parameter, from its element `first` on.
struct Block<'a> {
    parameter: usize,
    values: Values<'a>,
    row: Option<usize>,
    first: usize,
    bytes: &'a [u8],
}

impl Core {
    pub fn load(&mut self, path: &Path, scope: Scope) -> Result<Unmatched> {
        let call = self.call(ServerCall::Load);
        let none = || refusal(call, path, 0, "there is none".into());
        self.load_if_present(path, scope)?.ok_or_else(none)
    }

    pub fn load_if_present(&mut self, path: &Path, scope: Scope) -> Result<Option<Unmatched>> {
        let (group, is_alone) = (self.group.clone(), self.group.has_failed());
        if is_alone {
            self.abandon_step();
        }
        match self.resting_memory("load") {
            Ok(_) | Err(Error::StepFailed) => {}
            Err(error) => return Err(error),
        }
        let mut ranks = DiskCall {
            guard: (!is_alone).then(|| group.guard()).transpose()?,
            call: self.call(ServerCall::Load),
            rank: group.rank(),
            path,
        };
        let manifest = find_manifest(&mut ranks, scope)?;
        if manifest.is_none() && scope == Scope::Everything {
            return Ok(None);
        }
        let mut model = ranks
            .each(|progress| ModelReader::with_manifest(path, manifest.as_deref(), progress))?;
        let own = fingerprint(&model, scope);
        let is_same = ranks.leaders(own.clone())? == own;
        let mut found = ranks.each(|progress| {
            if !is_same {
                return Err("the model, or the kind of load, is not the same as on rank 0".into());
            }
            let unmatched = self.inspect(&mut model, scope)?;
            let mut found = Found {
                model,
                unmatched,
                scope,
                is_alone,
            };
            self.check(&mut found, progress).map(|()| found)
        })?;

        self.phase = Phase::Torn;
        ranks.each(|progress| self.keep(&mut found, progress))?;
        self.keep_counts(&mut found);
        if let Some(guard) = &mut ranks.guard {
            for (index, it) in self.layout.parameters.iter().enumerate() {
                (self.tally.live).set(index, found.model.layout(&it.declared.name).is_some());
            }
            self.hand_out(guard, ranks.call, false)?;
        }
        self.phase = Phase::Whole;
        Ok(Some(found.unmatched))
    }

    fn inspect(&self, model: &mut ModelReader, scope: Scope) -> disk::Result<Unmatched> {
        let (master, is_resumed) = (self.layout.precision.master, scope == Scope::Everything);
        if let Some(checkpoint) = model.checkpoint()
            && is_resumed
            && checkpoint.master != master
        {
            return Err(format!(
                "it holds {:?} values, and this server needs {master}; load_weights converts the \
                 weights alone",
                checkpoint.manifest.dtype
            ));
        }
        let unmatched = self.match_tensors(model, scope)?;
        let has_weights = self.whole_memory("load").is_ok();
        if scope != Scope::MatchingWeights || !(has_weights || unmatched.missing.is_empty()) {
            unmatched.expect_none()?;
        }
        if let Some(checkpoint) = model.checkpoint().filter(|_| is_resumed) {
            self.match_training(&checkpoint.manifest)?;
        }
        Ok(unmatched)
    }

    /// Reads everything that this rank needs, and keeps none of it.
    fn check(&self, found: &mut Found, progress: Progress<'_>) -> disk::Result<()> {
        let (precision, mut room) = (self.layout.precision, Vec::new());
        // Training resumes as it was, even with weights that had overflowed.
        let is_as_saved = found.scope == Scope::Everything
            && (found.model.checkpoint())
                .and_then(|it| it.manifest.weights_dtype.as_ref())
                .is_none_or(|saved| saved == precision.stored.name());
        self.read_parameters(found, progress, |block| {
            if !is_as_saved && matches!(block.values, Values::Weights) {
                let name = &self.layout.parameters[block.parameter].declared.name;
                convert((precision.master, precision.stored), block.bytes, &mut room)
                    .map_err(|problem| format!("in {name:?}, {problem}"))?;
            }
            Ok(())
        })?;
        for (name, all, dtype) in self.untrained_in(&found.model) {
            (found.model).read(&name, all, dtype, progress, &mut |_, _| Ok(()))?;
        }
        Ok(())
    }

    fn keep(&mut self, found: &mut Found, progress: Progress<'_>) -> disk::Result<()> {
        let pool = self.backend.pool(self.group.transport());
        let fresh = || ServerMemory::new(pool, &self.layout, self.settings.compresses);
        let mut memory = self.memory.take().map_or_else(fresh, Ok).map_err(text)?;
        let mut kept = memory.forget_residuals().map_err(text);
        if found.scope != Scope::Everything {
            kept = kept.and_then(|()| memory.forget_state(&self.layout).map_err(text));
        }
        let store = |block: Block<'_>| self.store(&mut memory, &block).map_err(text);
        kept = kept.and_then(|()| self.read_parameters(found, progress, store));
        self.memory = Some(memory);
        kept?;
        for (name, all, dtype) in self.untrained_in(&found.model) {
            let mut write = |at, bytes: &[u8]| self.untrained.write(&name, at, bytes).map_err(text);
            found.model.read(&name, all, dtype, progress, &mut write)?;
        }
        Ok(())
    }

    /// The untrained tensors that the model has. Every rank reads all their elements.
    fn untrained_in(&self, model: &ModelReader) -> Vec<(String, Range<usize>, DType)> {
        let present = (self.untrained.layouts()).filter(|(name, _)| model.layout(name).is_some());
        (present.map(|(name, it)| (name.into(), 0..it.element_count(), it.dtype()))).collect()
    }

    /// Gives `sink` what this rank needs of the parameters.
    fn read_parameters(
        &self,
        found: &mut Found,
        progress: Progress<'_>,
        mut sink: impl FnMut(Block<'_>) -> disk::Result<()>,
    ) -> disk::Result<()> {
        let (layout, rank) = (&self.layout, self.group.rank());
        for (index, parameter) in layout.parameters.iter().enumerate() {
            let (name, own) = (&parameter.declared.name, layout.piece_of(index, rank));
            if found.model.layout(name).is_none() {
                continue;
            }
            let residual = (self.settings.compresses).then_some((Values::Residual, None));
            for (values, row) in self.kept_values(parameter).chain(residual) {
                let sink = &mut |first, bytes: &[u8]| {
                    sink(Block {
                        parameter: index,
                        values,
                        row,
                        first,
                        bytes,
                    })
                };
                if let Values::Weights = values {
                    let elements = match found.is_alone {
                        true => 0..parameter.range.len(),
                        false => own.clone(),
                    };
                    (found.model).read(name, elements, layout.precision.master, progress, sink)?;
                } else if found.scope == Scope::Everything {
                    let (checkpoint, place) = found.model.in_checkpoint(name);
                    let manifest = &checkpoint.manifest;
                    // A residual is one rank's own, and means nothing among other ranks.
                    let has_residuals =
                        manifest.has_residuals && manifest.shards.len() == self.group.size();
                    match values {
                        Values::Residual if !has_residuals => Ok(()),
                        Values::Residual => checkpoint.read_residual(rank, place, progress, sink),
                        _ => checkpoint.read(values, place, own.clone(), progress, sink),
                    }?;
                }
            }
        }
        Ok(())
    }

    /// Only once every rank has its values, since the ranks compare their steps in each call.
    fn keep_counts(&mut self, found: &mut Found) {
        self.marks.clear();
        self.updates.fill(0);
        self.steps = 0;
        if let Some(checkpoint) = found.model.checkpoint()
            && found.scope == Scope::Everything
        {
            self.resume(&checkpoint.manifest);
        }
    }

    fn resume(&mut self, manifest: &Manifest) {
        self.metadata.clone_from(&manifest.metadata);
        (self.steps, self.residual_scale) = (manifest.steps, manifest.loss_scale);
        // Whether the loss is scaled at all is up to the program, which does the multiplying.
        if self.loss_scale != 1.0 && manifest.loss_scale != 1.0 {
            self.loss_scale = manifest.loss_scale;
        }
        for entry in &manifest.parameters {
            let index = self.layout.find(&entry.name);
            self.updates[index.expect("the names match")] = entry.updates;
        }
        for group in &mut self.groups {
            let saved = manifest.groups.iter().find(|it| it.name == group.name);
            group.learning_rate = saved.map_or(group.learning_rate, |entry| entry.learning_rate);
        }
    }

    fn store(&self, memory: &mut ServerMemory, block: &Block<'_>) -> Result<()> {
        let (parameter, precision) = (
            &self.layout.parameters[block.parameter],
            self.layout.precision,
        );
        let start = parameter.range.start + block.first;
        let elements = start..start + block.bytes.len() / precision.master.size();
        let stored = self.layout.stored(&elements);
        match block.values {
            Values::Weights if precision.is_mixed() => {
                let mut rounded = vec![0; stored.len()];
                precision.round(block.bytes, &mut rounded);
                DeviceSliceMut::of(&mut memory.weights[parameter.bucket], stored)?
                    .write(&rounded)?;
            }
            Values::Weights => DeviceSliceMut::of(&mut memory.weights[parameter.bucket], stored)?
                .write(block.bytes)?,
            Values::Residual => {
                DeviceSliceMut::of(&mut memory.residuals[parameter.bucket], stored)?
                    .write(block.bytes)?
            }
            Values::State(_) => {}
        }
        if let Some((row, own)) = block.row.zip(shared(&elements, &parameter.own)) {
            let part = own.start - start..own.end - start;
            let bytes = &block.bytes[bytes_of(&part, precision.master.size())];
            DeviceSliceMut::of(&mut memory.state, parameter.row(precision, row, &own))?
                .write(bytes)?;
        }
        Ok(())
    }
}

/// One rank reads the manifest, so that all load the same save. There is none only if all see none.
fn find_manifest(ranks: &mut DiskCall<'_>, scope: Scope) -> Result<Option<Vec<u8>>> {
    let (path, leads) = (ranks.path, ranks.leads());
    let look = |looks: bool| match scope {
        _ if !looks => Ok(None),
        Scope::Everything => read_manifest(path),
        _ => manifest_if_checkpoint(path),
    };
    // The last byte tells an empty file from none.
    let text = ranks.each(|_| look(leads))?;
    let mut text = ranks.leaders(text.map_or_else(Vec::new, |it| [it, vec![1]].concat()))?;
    if text.pop().is_some() {
        return Ok(Some(text));
    }
    ranks.each(|_| match look(!leads)? {
        None => Ok(None),
        Some(_) => Err(
            "there is one, but rank 0 sees none; every rank must give the same folder, \
             on a file system that they share"
                .into(),
        ),
    })
}

/// What must be the same on every rank, which may each have a copy of the model.
fn fingerprint(model: &ModelReader, scope: Scope) -> Vec<u8> {
    let tensors = Vec::from_iter(model.tensors());
    let checksum = crc32fast::hash(format!("{scope:?} {tensors:?}").as_bytes());
    checksum.to_le_bytes().into()
}

fn text(error: Error) -> String {
    error.to_string()
}
