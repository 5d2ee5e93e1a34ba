//! Making a parameter server on every rank, or on none.

use std::borrow::Cow;
use std::fmt;

use tensor_transport::Tensor;

use super::layout::{Layout, Outline};
use super::{ParameterServer, Update};
use crate::collective::Shards;
use crate::{Error, Group, Optimizer, ReduceOp, Result};

/// The settings of a [`ParameterServer`].
#[must_use]
pub struct ServerBuilder<'a> {
    group: &'a Group,
    parameters: Vec<(String, Cow<'a, [f32]>)>,
    optimizer: Option<Box<dyn Optimizer>>,
    op: ReduceOp,
}

impl<'a> ServerBuilder<'a> {
    pub(super) fn new(group: &'a Group) -> Self {
        Self {
            group,
            parameters: Vec::new(),
            optimizer: None,
            op: ReduceOp::Avg,
        }
    }

    /// Adds a parameter, from a `Vec` or a slice. Every rank gives the same names and lengths in
    /// the same order, and all start from rank 0's values.
    pub fn parameter(
        mut self,
        name: impl Into<String>,
        initial: impl Into<Cow<'a, [f32]>>,
    ) -> Self {
        self.parameters.push((name.into(), initial.into()));
        self
    }

    /// Sets the update rule, which is required. Give every rank the same.
    pub fn optimizer(mut self, optimizer: impl Optimizer) -> Self {
        self.optimizer = Some(Box::new(optimizer));
        self
    }

    /// How the ranks' gradients are combined: [`ReduceOp::Avg`], the default, or [`ReduceOp::Sum`].
    pub fn reduce_op(mut self, op: ReduceOp) -> Self {
        self.op = op;
        self
    }

    /// Compares the ranks' settings, and hands out rank 0's weights. It is a collective.
    ///
    /// # Errors
    /// [`Error::Build`] on every rank if any has bad settings, other parameters than rank 0, or too
    /// little memory. The group survives that. Otherwise as [`Group::barrier`].
    pub fn build(self) -> Result<ParameterServer> {
        let group = self.group;
        let outline = self.outline();
        let encoded = postcard::to_stdvec(&outline).expect("an outline always serializes");
        let leaders = postcard::from_bytes(&bytes_of_rank(group, 0, encoded)?);
        let server = (leaders.map_err(|_| "rank 0's settings cannot be read".to_owned()))
            .and_then(|leaders| self.build_here(&outline, &leaders));
        let mut server = on_every_rank(group, server)?;
        let len = server.layout.len();
        group.broadcast(&mut server.memory_mut()?[..len], 0)?;
        Ok(server)
    }

    fn outline(&self) -> Outline {
        let parameters = self.parameters.iter();
        Outline {
            parameters: Vec::from_iter(
                parameters.map(|(name, values)| (name.clone(), values.len())),
            ),
            averages: self.op == ReduceOp::Avg,
            state_len: self
                .optimizer
                .as_ref()
                .map_or(0, |optimizer| optimizer.state_len()),
        }
    }

    /// The error is a description for the other ranks.
    fn build_here(self, outline: &Outline, leaders: &Outline) -> Result<ParameterServer, String> {
        let Self { group, op, .. } = self;
        let number = group.number_a_server();
        let optimizer = self.optimizer.ok_or("no optimizer was given")?;
        optimizer.validate()?;
        if !matches!(op, ReduceOp::Avg | ReduceOp::Sum) {
            return Err(format!(
                "the gradients' reduce op is {op}, but must be avg or sum"
            ));
        }
        let layout = Layout::new(outline)?;
        outline.compare(leaders)?;

        let zeros = |rows, columns| -> Result<Tensor, String> {
            let tensor = group.transport().zeros::<f32>([rows, columns]);
            tensor.map_err(|error| error.to_string())
        };
        let shard = Shards::new(layout.len() * size_of::<f32>(), group.size()).of(group.rank());
        let state = zeros(outline.state_len, shard.len() / size_of::<f32>())?;
        let mut server = ParameterServer {
            memory: Some(zeros(2, layout.len())?),
            update: Update::new(optimizer, op, state, shard.start),
            group: group.clone(),
            layout,
            number,
            op,
            steps: 0,
        };
        for (name, initial) in self.parameters {
            server
                .initialise(&name, &initial)
                .map_err(|error| error.to_string())?;
        }
        Ok(server)
    }
}

/// Turns the lowest rank's problem, if any has one, into the same error on all.
fn on_every_rank<T>(group: &Group, own: Result<T, String>) -> Result<T> {
    let mut lowest = [if own.is_ok() {
        u64::MAX
    } else {
        group.rank() as u64
    }];
    group.all_reduce(&mut lowest, ReduceOp::Min)?;
    match (own, lowest) {
        (Ok(value), [u64::MAX]) => Ok(value),
        (own, [rank]) => {
            let rank = rank as usize;
            let problem = bytes_of_rank(group, rank, own.err().unwrap_or_default().into())?;
            let problem = String::from_utf8_lossy(&problem).into_owned();
            Err(Error::Build { rank, problem })
        }
    }
}

/// Broadcasts bytes whose length only the root knows.
fn bytes_of_rank(group: &Group, root: usize, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    let mut len = [bytes.len() as u64];
    group.broadcast(&mut len, root)?;
    let len = len[0] as usize;
    let room = bytes.try_reserve(len.saturating_sub(bytes.len()));
    room.map_err(|_| Error::Garbled { rank: root })?;
    bytes.resize(len, 0);
    group.broadcast(&mut bytes, root)?;
    Ok(bytes)
}

impl fmt::Debug for ServerBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServerBuilder")
            .field(&self.outline())
            .finish()
    }
}
