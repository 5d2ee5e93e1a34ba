//! One rank's copy of a model.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var, bail};
use candle_nn::VarMap;

use super::agreement::{on_every_rank, text_of_rank};
use super::buckets;
use super::tensors::dtype_of;
use crate::Group;

/// The variables of a model, which every rank has with the same names, dtypes and shapes. They are
/// in the order of their names, since a `VarMap` has another order in each process.
pub(super) struct Replica {
    pub group: Group,
    variables: Vec<Variable>,
}

pub(super) struct Variable {
    pub name: String,
    pub var: Var,
    is_trained: bool,
    /// Its other names, if weights are tied.
    aliases: Vec<String>,
}

impl Replica {
    /// Compares the ranks' variables, and gives them rank 0's values. It is a collective.
    pub fn join(group: &Group, map: &VarMap, trained: &[Var]) -> Result<Self> {
        let variables = on_every_rank(group, list(map, trained))?;
        let own = String::from_iter(variables.iter().map(|it| format!("{it}\n")));
        let leaders = text_of_rank(group, 0, own.clone())?;
        on_every_rank(group, compare(&own, &leaders))?;
        let replica = Self {
            group: group.clone(),
            variables,
        };
        replica.broadcast(0)?;
        Ok(replica)
    }

    pub fn broadcast(&self, root: usize) -> Result<()> {
        let is_root = self.group.rank() == root;
        let vars = self.variables.iter().map(|it| &it.var);
        buckets::exchange(
            &self.group,
            vars.map(|var| (var, is_root.then(|| var.as_tensor().clone()))),
            |bucket| Ok(self.group.broadcast_tensor(bucket, root)?),
            |var, value| var.set(&value),
        )
    }

    pub fn trained(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().filter(|it| it.is_trained)
    }

    pub fn untrained(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().filter(|it| !it.is_trained)
    }
}

impl Variable {
    /// This rank's gradient, if it has one.
    pub fn gradient<'a>(&self, gradients: &'a GradStore) -> Result<Option<&'a Tensor>> {
        match gradients.get(&self.var) {
            Some(it) if (it.dtype(), it.dims()) != (self.var.dtype(), self.var.dims()) => {
                bail!("the gradient of {self} is {}", layout_of(it))
            }
            gradient => Ok(gradient),
        }
    }
}

/// One line, with all that the ranks must agree on.
impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({}", self.name, layout_of(&self.var))?;
        for alias in &self.aliases {
            write!(f, ", tied to {alias:?}")?;
        }
        f.write_str(if self.is_trained { ")" } else { ", frozen)" })
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica")
            .field("group", &self.group)
            .field("variables", &self.variables.len())
            .finish()
    }
}

fn layout_of(tensor: &Tensor) -> String {
    format!("{}{:?}", tensor.dtype().as_str(), tensor.dims())
}

fn list(map: &VarMap, trained: &[Var]) -> Result<Vec<Variable>> {
    let map = map.data().lock().unwrap_or_else(PoisonError::into_inner);
    // Like candle's optimizers, this passes over integers.
    let trained = Vec::from_iter(trained.iter().filter(|var| var.dtype().is_float()));
    let trained_ids = HashSet::<_>::from_iter(trained.iter().map(|var| var.id()));
    let (mut variables, mut places) = (Vec::<Variable>::new(), HashMap::new());
    for (name, var) in BTreeMap::from_iter(map.iter()) {
        dtype_of(var.dtype())?;
        let place = *places.entry(var.id()).or_insert(variables.len());
        match variables.get_mut(place) {
            Some(first) => first.aliases.push(name.clone()),
            None => variables.push(Variable {
                name: name.clone(),
                var: var.clone(),
                is_trained: trained_ids.contains(&var.id()),
                aliases: Vec::new(),
            }),
        }
    }
    if trained.is_empty() {
        bail!("there is no variable to train; make the model before the optimizer")
    }
    for var in trained {
        let Some(&place) = places.get(&var.id()) else {
            bail!(
                "a variable to train ({}) is not in the VarMap; insert it, so that the ranks can \
                 pair it by name",
                layout_of(var)
            )
        };
        if !matches!(
            var.dtype(),
            DType::F16 | DType::BF16 | DType::F32 | DType::F64
        ) {
            bail!(
                "the gradients of {} cannot be averaged; train it in 16 bits or more",
                variables[place]
            )
        }
    }
    Ok(variables)
}

/// Describes the first difference between two lists of variables.
fn compare(own: &str, leaders: &str) -> Result<()> {
    let [own, leaders] = [own, leaders].map(|text| BTreeSet::from_iter(text.lines()));
    let difference = match (
        own.difference(&leaders).next(),
        leaders.difference(&own).next(),
    ) {
        (None, None) => return Ok(()),
        (Some(own), Some(leaders)) => format!("has {own} where rank 0's has {leaders}"),
        (Some(own), None) => format!("has {own}, which rank 0's lacks"),
        (None, Some(leaders)) => format!("lacks {leaders}, which rank 0's has"),
    };
    bail!("the model {difference}; make the same model on every rank")
}
