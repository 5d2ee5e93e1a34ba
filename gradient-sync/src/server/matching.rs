//! Pairing a server's tensors with those of a model on disk, by name.

use std::collections::HashSet;

use tensor_transport::DType;

use super::core::Core;
use crate::checkpoint::Manifest;
use crate::disk::Result;
use crate::model::ModelReader;
use crate::optimizer::require_non_negative;
use crate::tensor_file::is_convertible;

/// An error lists so many names of each kind, and counts the rest.
const LISTED: usize = 32;

/// What a load takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Everything,
    /// The rest starts afresh.
    Weights,
    /// The same, of only those tensors that both sides have.
    MatchingWeights,
}

/// The tensors that [`load_matching_weights`](crate::ParameterServer::load_matching_weights) found on
/// only one side.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// Those that the model on disk lacks. They keep their values.
    pub missing: Vec<String>,
    /// Those that the server lacks.
    pub unexpected: Vec<String>,
}

impl Unmatched {
    /// The error names them all.
    pub(super) fn expect_none(&self) -> Result<()> {
        let missing = list(&self.missing).map(|it| format!("it has no parameter named {it}"));
        let unexpected =
            list(&self.unexpected).map(|it| format!("it has {it}, which this server lacks"));
        match Vec::from_iter(missing.into_iter().chain(unexpected)).join("; ") {
            problems if problems.is_empty() => Ok(()),
            problems => Err(problems),
        }
    }
}

fn list(names: &[String]) -> Option<String> {
    let listed = Vec::from_iter(names.iter().take(LISTED).map(|name| format!("{name:?}")));
    match names.len() {
        0 => None,
        1..=LISTED => Some(listed.join(", ")),
        all => Some(format!("{} and {} more", listed.join(", "), all - LISTED)),
    }
}

impl Core {
    /// The name, the dtype and the shape of each parameter, and then of each untrained tensor.
    fn tensors(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        let parameters = self.layout.parameters.iter();
        let parameters = parameters.map(|it| (&it.name[..], self.settings.dtype, &it.shape[..]));
        let untrained = self.untrained.iter().map(|(name, it)| (name, it.layout()));
        parameters.chain(untrained.map(|(name, it)| (name, it.dtype(), it.shape())))
    }

    /// Fails if a tensor that both sides have does not fit.
    pub fn match_tensors(&self, model: &ModelReader, scope: Scope) -> Result<Unmatched> {
        // The first version of the format had no place for untrained tensors.
        let lacks_untrained = scope != Scope::MatchingWeights
            && (model.checkpoint()).is_some_and(|it| it.manifest.untrained.is_none());
        let mut unmatched = Unmatched::default();
        for (index, (name, dtype, shape)) in self.tensors().enumerate() {
            match model.layout(name) {
                None if lacks_untrained && index >= self.layout.parameters.len() => {}
                None => unmatched.missing.push(name.into()),
                Some(theirs) if theirs.shape() != shape => {
                    return Err(format!(
                        "it has {name:?} with the shape {:?}, and this server with {shape:?}",
                        theirs.shape()
                    ));
                }
                Some(theirs) if !is_convertible(theirs.dtype(), dtype) => {
                    return Err(format!(
                        "it has {name:?} as {}, and this server as {dtype}; only f16, bf16, f32 and \
                         f64 are converted",
                        theirs.dtype()
                    ));
                }
                Some(_) => {}
            }
        }
        let own = HashSet::<_>::from_iter(self.tensors().map(|(name, ..)| name));
        let unexpected = model.tensors().filter(|(name, _)| !own.contains(name));
        unmatched.unexpected = unexpected.map(|(name, _)| name.into()).collect();
        Ok(unmatched)
    }

    /// Whether training can resume from a checkpoint whose tensors all match.
    pub fn match_training(&self, manifest: &Manifest) -> Result<()> {
        let advice = "load_weights takes the weights alone";
        if let Some(entry) = (manifest.untrained.iter().flatten())
            .find(|entry| self.layout.find(&entry.name).is_ok())
        {
            let name = &entry.name;
            return Err(format!(
                "it did not train {name:?}, and this server does; {advice}"
            ));
        }
        for entry in &manifest.parameters {
            let name = &entry.name;
            let own = (self.layout.parameter(name))
                .map_err(|_| format!("it trained {name:?}, and this server does not; {advice}"))?;
            let own = own.state_names;
            if entry.state != own {
                return Err(format!(
                    "its optimizer kept {:?} for {name:?}, and this server's keeps {own:?}; {advice}",
                    entry.state
                ));
            }
        }
        for group in &manifest.groups {
            require_non_negative("its learning rate", group.learning_rate)?;
        }
        match manifest.loss_scale.is_normal() && manifest.loss_scale > 0.0 {
            true => Ok(()),
            false => Err(format!("its loss scale is {}", manifest.loss_scale)),
        }
    }
}
