//! Each rank reads what it owns of a checkpoint or a model: once to check, and once to keep.

use std::path::Path;

use tensor_transport::Layout;

use super::core::{Core, Phase};
use super::elastic::Cargo;
use super::layout::{ModelLayout, Parameter};
use super::matching::{Scope, Unmatched};
use super::memory::ServerMemory;
use super::on_disk::{DiskCall, refusal};
use crate::checkpoint::{Checkpoint, Manifest, Values, manifest_if_checkpoint, read_manifest};
use crate::collective::{Call, ServerCall};
use crate::disk::{self, Progress};
use crate::group::CompoundCall;
use crate::model::ModelReader;
use crate::tensor_file::convert;
use crate::{Error, Group, Result};

/// A model on disk, and what this rank wants of it.
struct Loader<'a> {
    model: ModelReader,
    scope: Scope,
    group: &'a Group,
    /// Whether this rank reads all the weights, for want of others to hand them out.
    is_alone: bool,
    wants_residuals: bool,
}

impl Loader<'_> {
    /// The checkpoint, if training resumes from it.
    fn resumed(&self) -> Option<&Checkpoint> {
        (self.model.checkpoint()).filter(|_| self.scope == Scope::Everything)
    }

    /// Gives `sink` what this rank needs of the parameters, as blocks of master values, each with
    /// the index of its first element.
    fn read_parameters(
        &mut self,
        layout: &ModelLayout,
        progress: Progress<'_>,
        mut sink: impl FnMut(&Parameter, Values<'_>, usize, &[u8]) -> disk::Result<()>,
    ) -> disk::Result<()> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let manifest = self.resumed().map(|it| &it.manifest);
        // A residual is one rank's own, and means nothing among other ranks.
        let has_residuals = manifest.is_some_and(|it| it.has_residuals && it.shards.len() == size);
        let residuals = (has_residuals && self.wants_residuals).then_some(Values::Residual);
        for (index, parameter) in layout.parameters.iter().enumerate() {
            let name = &parameter.name;
            if self.model.layout(name).is_none() {
                continue;
            }
            for values in parameter.kept_values().chain(residuals) {
                let sink = &mut |first, bytes: &[u8]| sink(parameter, values, first, bytes);
                let own = layout.shard_of(index, rank);
                if let Values::Weights = values {
                    let all = 0..parameter.range.len();
                    let elements = if self.is_alone { all } else { own };
                    (self.model).read(name, elements, layout.precision.master, progress, sink)?;
                } else if self.scope == Scope::Everything {
                    let (checkpoint, place) = self.model.in_checkpoint(name);
                    match values {
                        Values::Residual => checkpoint.read_residual(rank, place, progress, sink),
                        _ => checkpoint.read(values, place, own, progress, sink),
                    }?;
                }
            }
        }
        Ok(())
    }
}

impl Core {
    pub fn load(&mut self, path: &Path, scope: Scope) -> Result<Unmatched> {
        let none = || refusal("load", path)(0, "there is none".into());
        self.load_if_present(path, scope)?.ok_or_else(none)
    }

    pub fn load_if_present(&mut self, path: &Path, scope: Scope) -> Result<Option<Unmatched>> {
        let is_alone = match self.elastic {
            Some(_) => self.group.is_out(),
            None => self.group.has_failed(),
        };
        if is_alone {
            self.abandon_step();
        }
        match self.resting_memory("load") {
            Ok(_) | Err(Error::StepFailed) => {}
            Err(error) => return Err(error),
        }
        if is_alone || self.elastic.is_none() {
            return self.load_once(path, scope, is_alone);
        }
        self.retrying(Cargo::State, |core| core.load_once(path, scope, false))
    }

    fn load_once(
        &mut self,
        path: &Path,
        scope: Scope,
        is_alone: bool,
    ) -> Result<Option<Unmatched>> {
        let group = self.group.clone();
        // In a second try, some ranks may have the checkpoint's step already.
        let steps = if self.elastic.is_some() {
            0
        } else {
            self.steps
        };
        let signature = Call::of_server(ServerCall::Load, self.number, steps);
        let guard = (!is_alone).then(|| group.guard()).transpose()?;
        let mut ranks = DiskCall {
            call: guard.map(|it| CompoundCall::new(it, signature)),
            action: "load",
            rank: group.rank(),
            path,
        };
        let manifest = find_manifest(&mut ranks, scope)?;
        if manifest.is_none() && scope == Scope::Everything {
            return Ok(None);
        }
        let model = ranks
            .each(|progress| ModelReader::with_manifest(path, manifest.as_deref(), progress))?;
        let own = checksum(&model, scope);
        let is_same = ranks.leaders(own.clone())? == own;
        let mut loader = Loader {
            model,
            scope,
            group: &group,
            is_alone,
            wants_residuals: self.settings.compresses,
        };
        let unmatched = ranks.each(|progress| {
            if !is_same {
                return Err("the model, or the kind of load, is not the same as on rank 0".into());
            }
            let unmatched = self.inspect(&loader)?;
            self.check(&mut loader, progress).map(|()| unmatched)
        })?;

        self.phase = Phase::Torn;
        ranks.each(|progress| self.keep(&mut loader, progress))?;
        // The counts change only once every rank has its values, since each call compares the steps.
        self.marks.clear();
        self.updates.fill(0);
        self.steps = 0;
        if let Some(checkpoint) = loader.resumed() {
            self.resume(&checkpoint.manifest);
        }
        if let Some(call) = &mut ranks.call {
            for (index, it) in self.layout.parameters.iter().enumerate() {
                (self.tally.live).set(index, loader.model.layout(&it.name).is_some());
            }
            match self.elastic {
                Some(_) => self.spread_what_was_loaded(call)?,
                None => self.hand_out(call, false)?,
            }
        }
        self.phase = Phase::Whole;
        Ok(Some(unmatched))
    }

    fn inspect(&self, loader: &Loader<'_>) -> disk::Result<Unmatched> {
        let master = self.layout.precision.master;
        if let Some(checkpoint) = loader.resumed().filter(|it| it.master != master) {
            return Err(format!(
                "it holds {:?} values, and this server needs {master}; load_weights converts the \
                 weights alone",
                checkpoint.manifest.dtype
            ));
        }
        let unmatched = self.match_tensors(&loader.model, loader.scope)?;
        let is_whole = self.whole_memory("load").is_ok() && self.expect_state().is_ok();
        let ends_whole = is_whole || unmatched.missing.is_empty();
        if loader.scope != Scope::MatchingWeights || !ends_whole {
            unmatched.expect_none()?;
        }
        if let Some(checkpoint) = loader.resumed() {
            self.match_training(&checkpoint.manifest)?;
        }
        Ok(unmatched)
    }

    /// Reads everything that this rank needs, and keeps none of it.
    fn check(&self, loader: &mut Loader<'_>, progress: Progress<'_>) -> disk::Result<()> {
        let (precision, mut room) = (self.layout.precision, Vec::new());
        // Training resumes as it was, even with weights that had overflowed.
        let is_as_saved = loader.resumed().is_some_and(|it| {
            (it.manifest.weights_dtype.as_ref()).is_none_or(|it| it == precision.stored.name())
        });
        loader.read_parameters(&self.layout, progress, |parameter, values, _, bytes| {
            if !is_as_saved && matches!(values, Values::Weights) {
                convert((precision.master, precision.stored), bytes, &mut room)
                    .map_err(|problem| format!("in {:?}, {problem}", parameter.name))?;
            }
            Ok(())
        })?;
        for (name, layout) in self.untrained_in(&loader.model) {
            (loader.model).read_all(&name, &layout, progress, &mut |_, _| Ok(()))?;
        }
        Ok(())
    }

    fn keep(&mut self, loader: &mut Loader<'_>, progress: Progress<'_>) -> disk::Result<()> {
        let pool = self.backend.pool(self.group.transport());
        let fresh = || ServerMemory::new(pool, &self.layout, self.settings.compresses);
        let memory = self.memory.take().map_or_else(fresh, Ok).map_err(text)?;
        let memory = self.memory.insert(memory);
        memory.forget_residuals(&self.kernels).map_err(text)?;
        if loader.scope != Scope::Everything {
            memory
                .forget_state(&self.layout, &self.kernels)
                .map_err(text)?;
        }
        loader.read_parameters(&self.layout, progress, |parameter, values, first, bytes| {
            memory.store(parameter, values, first, bytes).map_err(text)
        })?;
        for (name, layout) in self.untrained_in(&loader.model) {
            let write =
                &mut |at, bytes: &[u8]| self.untrained.write(&name, at, bytes).map_err(text);
            loader.model.read_all(&name, &layout, progress, write)?;
        }
        Ok(())
    }

    /// The untrained tensors that the model has. Every rank reads all their elements.
    fn untrained_in(&self, model: &ModelReader) -> Vec<(String, Layout)> {
        let present = (self.untrained.iter()).filter(|(name, _)| model.layout(name).is_some());
        (present.map(|(name, tensor)| (name.into(), tensor.layout().clone()))).collect()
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
fn checksum(model: &ModelReader, scope: Scope) -> Vec<u8> {
    let tensors = Vec::from_iter(model.tensors());
    let checksum = crc32fast::hash(format!("{scope:?} {tensors:?}").as_bytes());
    checksum.to_le_bytes().into()
}

fn text(error: Error) -> String {
    error.to_string()
}
