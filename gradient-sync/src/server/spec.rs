//! Making a parameter server on every rank, or on none.

use std::collections::{BTreeMap, HashMap, HashSet};

use tensor_transport::{DType, Layout, Tensor};

use super::backward::Marks;
use super::batch::ServerKernels;
use super::buckets::{allocate, cut};
use super::core::{Core, Phase};

use super::layout::{ModelLayout, Parameter};
use super::memory::{Private, ServerMemory};
use super::overlap::Overlap;
use super::rule::{DEFAULT_GROUP, ParameterGroup};
use super::settings::{Description, ServerSettings};
use super::tally::StepTally;
use super::untrained::UntrainedTensors;
use crate::collective::{Backend, Call, Operand, ServerCall};
use crate::device_slice::DeviceSliceMut;
use crate::disk::layout_of;
use crate::group::CompoundCall;
use crate::kernels::Precision;
use crate::{Error, Failure, Group, Result};

/// A parameter's first values, of any type.
pub(super) trait Initial: Send {
    fn bytes(&self) -> &[u8];
}

enum Arena<'a> {
    Pooled(Vec<Box<dyn Initial + 'a>>),
    Foreign,
}

/// All that a server needs but for the user's buffers, which stay whole until every rank has this.
pub(super) struct Prepared {
    /// Without its memory.
    pub core: Core,
    /// For each arena that is in the pool, its buckets' weights and gradients.
    pooled: Vec<Option<[Vec<Tensor>; 2]>>,
    private: Private,
    overlap: Option<Overlap>,
}

/// What a builder has been given.
pub(super) struct ServerSpec<'a> {
    pub group: &'a Group,
    pub settings: ServerSettings,

    parameters: Vec<Parameter>,
    arenas: Vec<Arena<'a>>,
    /// The weights and the gradients of each foreign arena in turn.
    pub buffers: Vec<Tensor>,
    untrained: Vec<(String, Layout, Box<dyn Initial + 'a>)>,
    pub default_group: Option<ParameterGroup>,
    /// Each with the names of its members.
    pub groups: Vec<(ParameterGroup, Vec<String>)>,
    /// The first that was noticed while parameters were added.
    problem: Option<String>,
}

impl<'a> ServerSpec<'a> {
    pub fn new(group: &'a Group, dtype: DType) -> Self {
        Self {
            group,
            settings: ServerSettings::new(dtype),

            parameters: Vec::new(),
            arenas: Vec::new(),
            buffers: Vec::new(),
            untrained: Vec::new(),
            default_group: None,
            groups: Vec::new(),
            problem: None,
        }
    }

    pub fn add_pooled(&mut self, name: String, shape: &[usize], initial: Box<dyn Initial + 'a>) {
        let given = initial.bytes().len() / self.settings.dtype.size();
        match self.arenas.last_mut() {
            Some(Arena::Pooled(initials)) => initials.push(initial),
            _ => self.arenas.push(Arena::Pooled(vec![initial])),
        }
        if self.declare(name.clone(), shape.to_vec(), false) != given {
            self.refuse(format!(
                "{name:?} has the shape {shape:?}, but {given} values"
            ));
        }
    }

    pub fn add_untrained(
        &mut self,
        name: String,
        (dtype, shape): (DType, &[usize]),
        initial: Box<dyn Initial + 'a>,
    ) {
        let given = initial.bytes().len();
        match layout_of(&name, dtype, shape) {
            Ok(it) if it.byte_len() == given => self.untrained.push((name, it, initial)),
            Ok(it) => self.refuse(format!(
                "{name:?} is {it}, but its values have {given} bytes"
            )),
            Err(problem) => self.refuse(problem),
        }
    }

    pub fn add_foreign(&mut self, tensors: [Tensor; 2], parameters: Vec<(String, Vec<usize>)>) {
        let Some((first, _)) = parameters.first().cloned() else {
            self.buffers.extend(tensors);
            return self.refuse("a pair of buffers was given no parameters".into());
        };
        self.arenas.push(Arena::Foreign);
        let (dtype, mut count) = (self.settings.dtype, 0usize);
        for (name, shape) in parameters {
            count = count.saturating_add(self.declare(name, shape, true));
        }
        for (what, tensor) in ["weights", "gradients"].into_iter().zip(&tensors) {
            let layout = tensor.layout();
            let problem = if (layout.dtype(), layout.element_count()) != (dtype, count) {
                format!("is {layout}, but its parameters make {dtype}[{count}]")
            } else if !tensor.is_writable() {
                "is read-only".into()
            } else if !tensor.as_ptr().addr().is_multiple_of(dtype.size()) {
                format!("is not aligned for {dtype}")
            } else {
                continue;
            };
            self.refuse(format!("the buffer with the {what} of {first:?} {problem}"));
        }
        self.buffers.extend(tensors);
    }

    /// Adds a parameter to the last arena, and returns its number of elements.
    fn declare(&mut self, name: String, shape: Vec<usize>, is_foreign: bool) -> usize {
        if let Err(problem) = layout_of(&name, self.settings.dtype, &shape) {
            self.refuse(problem);
        }
        let parameter = Parameter {
            name,
            shape,
            arena: self.arenas.len() - 1,
            is_foreign,
            group: None,
            state_names: &[],
            precision: Precision::of(self.settings.dtype),
            bucket: 0,
            range: 0..0,
            own: 0..0,
            state_at: 0,
        };
        let count = parameter.count();
        self.parameters.push(parameter);
        count
    }

    fn refuse(&mut self, problem: String) {
        self.problem.get_or_insert(problem);
    }

    pub fn build(mut self) -> Result<Core, Failure> {
        let (mut call, prepared) = match self.prepare_on_every_rank() {
            Ok(prepared) => prepared,
            Err(error) => return Err(Failure::new(error, self.buffers)),
        };
        let group = self.group;
        let (mut core, mut memory, shapes) = self.assemble(prepared);

        // If a broadcast fails, a peer may still write its tensor, except on rank 0.
        let mut at_risk = None;
        let tensors = (memory.weights.iter_mut()).chain([&mut core.untrained.buffer]);
        let adopted = tensors.enumerate().try_for_each(|(bucket, tensor)| {
            call.broadcast(Operand::of(tensor), 0)
                .inspect_err(|_| at_risk = Some(bucket).filter(|_| group.rank() != 0))
        });
        if let Err(error) = adopted.and_then(|()| memory.widen_weights(&core.layout, &core.backend))
        {
            call.abort(&error);
            let at_risk = at_risk.filter(|_| !call.guard.await_release());
            return Err(shapes.give_back(error, memory.into_buffers(&core.layout, at_risk)));
        }
        core.memory = Some(memory);
        Ok(core)
    }

    /// Cuts the user's buffers into buckets.
    pub fn assemble(self, prepared: Prepared) -> (Core, ServerMemory, Shapes) {
        let shapes = Shapes(self.buffers.iter().map(|it| it.shape().to_vec()).collect());
        let (mut buffers, mut weights, mut gradients) = (self.buffers.into_iter(), vec![], vec![]);
        for (pooled, buckets) in prepared
            .pooled
            .into_iter()
            .zip(prepared.core.layout.arenas())
        {
            let mut next = || cut(buffers.next().expect("each arena has two"), buckets);
            let [its_weights, its_gradients] = pooled.unwrap_or_else(|| [next(), next()]);
            weights.extend(its_weights);
            gradients.extend(its_gradients);
        }
        let mut memory = ServerMemory::of(weights, gradients, prepared.private);
        memory.overlap = prepared.overlap;
        (prepared.core, memory, shapes)
    }

    fn prepare_on_every_rank(&mut self) -> Result<(CompoundCall<'a>, Prepared)> {
        let (guard, number) = (self.group.guard()?, self.group.number_a_server());
        let mut call = CompoundCall::new(guard, Call::of_server(ServerCall::Build, number, 0));
        let (groups, description) = self.settle_groups();
        let comparison = description.compare_with_rank_0(&mut call)?;
        let prepared = self.prepare(groups, comparison, number);
        let mut prepared =
            call.on_every_rank(prepared, |rank, problem| Error::Build { rank, problem })?;
        let core = &mut prepared.core;
        core.marks.headroom = core.headroom(&mut call, self.group)?;
        Ok((call, prepared))
    }

    pub fn settle_groups(&mut self) -> (Result<Vec<ParameterGroup>, String>, Description) {
        let groups = self.assign_groups();
        let description = self.describe(groups.as_deref().unwrap_or_default());
        (groups, description)
    }

    /// This rank's own problems come before that of its `comparison` with another.
    pub fn prepare(
        &mut self,
        groups: Result<Vec<ParameterGroup>, String>,
        comparison: Result<(), String>,
        number: u32,
    ) -> Result<Prepared, String> {
        let groups = groups?;
        self.problem.take().map_or(Ok(()), Err)?;
        self.settings.validate()?;
        let backend = self.choose_backend(&groups)?;
        let (parameters, size) = (std::mem::take(&mut self.parameters), self.group.size());
        // An elastic server gets its shards when it first moves to a group.
        let shard = if self.settings.is_elastic {
            size
        } else {
            self.group.rank()
        };
        let layout = ModelLayout::new(parameters, &self.settings, shard, size)?;
        let (mut seen, mut names) = (HashSet::new(), self.untrained.iter().map(|it| &it.0));
        if let Some(name) = names.find(|&it| layout.find(it).is_ok() || !seen.insert(it)) {
            return Err(format!("two tensors are named {name:?}"));
        }
        comparison?;
        (self.allocate(backend, layout, groups, number)).map_err(|error| error.to_string())
    }

    /// Tells each parameter its group, and returns the groups.
    fn assign_groups(&mut self) -> Result<Vec<ParameterGroup>, String> {
        let mut groups = Vec::from_iter(self.default_group.take());
        let default = groups.first().map(|_| 0);
        let mut members = HashMap::new();
        for (group, names) in self.groups.drain(..) {
            let name = &group.name;
            if name == DEFAULT_GROUP || groups.iter().any(|other| other.name == *name) {
                return Err(format!(
                    "the name {name:?} is taken by another parameter group"
                ));
            }
            for name in names {
                if members.insert(name.clone(), groups.len()).is_some() {
                    return Err(format!("{name:?} is put in a parameter group twice"));
                }
            }
            groups.push(group);
        }
        groups.iter().try_for_each(ParameterGroup::validate)?;
        for parameter in &mut self.parameters {
            parameter.group = members.remove(&parameter.name).or(default);
            parameter.state_names = parameter.group.map_or(&[], |it| groups[it].state_names);
        }
        match members.into_iter().min() {
            Some((name, group)) => Err(format!(
                "the parameter group {:?} has {name:?}, which is no parameter",
                groups[group].name
            )),
            None => Ok(groups),
        }
    }

    fn describe(&self, groups: &[ParameterGroup]) -> Description {
        let mut description = Description::of(&self.settings);
        description.add_all("optimizer", groups.iter().map(ParameterGroup::describe));
        let describe = |it: &Parameter| {
            let mut text = format!("{:?} of shape {:?}", it.name, it.shape);
            if it.is_foreign {
                text += &format!(" in buffer {}", it.arena);
            }
            let group = it.group.and_then(|group| groups.get(group));
            if let Some(group) = group.filter(|group| group.name != DEFAULT_GROUP) {
                text += &format!(" in the group {:?}", group.name);
            }
            text
        };
        description.add_all("parameter", self.parameters.iter().map(describe));
        let untrained = self.untrained.iter();
        let untrained = untrained.map(|(name, layout, _)| format!("{name:?}, {layout}"));
        description.add_all("untrained tensor", untrained);
        description
    }

    fn choose_backend(&self, groups: &[ParameterGroup]) -> Result<Backend, String> {
        let location = self.settings.location;
        for buffer in &self.buffers {
            if buffer.location() != location {
                return Err(format!(
                    "a buffer is at {:?}, but the server is at {location:?}; give the builder the buffers' GPU",
                    buffer.location()
                ));
            }
            (buffer.synchronize(self.group.transport().timeout()))
                .map_err(|error| error.to_string())?;
        }
        let backend = Backend::at(location).map_err(|error| error.to_string())?;
        match groups.iter().find(|group| !group.runs_on(&backend)) {
            Some(group) => Err(format!(
                "a GPU has no kernel for {}; run it yourself between sum_gradients and hand_out_weights",
                group.description
            )),
            None => Ok(backend),
        }
    }

    fn allocate(
        &mut self,
        backend: Backend,
        layout: ModelLayout,
        groups: Vec<ParameterGroup>,
        number: u32,
    ) -> Result<Prepared> {
        let (pool, dtype) = (backend.pool(self.group.transport()), self.settings.dtype);
        let layouts = self.untrained.iter().map(|it| (it.0.clone(), it.1.clone()));
        let mut untrained = UntrainedTensors::new(pool, layouts)?;
        for (name, _, initial) in self.untrained.drain(..) {
            untrained.write(&name, 0, initial.bytes())?;
        }
        let mut pooled = Vec::new();
        for (arena, buckets) in self.arenas.drain(..).zip(layout.arenas()) {
            let Arena::Pooled(initials) = arena else {
                pooled.push(None);
                continue;
            };
            let mut weights = allocate(pool, dtype, buckets)?;
            let parameters = &layout.parameters[buckets[0].parameters.start..];
            // The first values are freed before the gradients take their room.
            for (initial, parameter) in initials.into_iter().zip(parameters) {
                let bucket = &mut weights[parameter.bucket - parameters[0].bucket];
                let bytes = parameter.bytes(&parameter.range);
                DeviceSliceMut::of(bucket, bytes)?.write(initial.bytes())?;
            }
            pooled.push(Some([weights, allocate(pool, dtype, buckets)?]));
        }
        let overlap = || Overlap::new(self.group, number, self.settings, &layout, None);
        let overlaps = self.group.size() > 1 && !self.settings.is_elastic;
        Ok(Prepared {
            private: Private::new(pool, &layout, self.settings.compresses)?,
            overlap: overlaps.then(overlap).transpose()?,
            pooled,
            core: Core {
                updates: vec![0; layout.parameters.len()],
                marks: Marks::new(&layout, self.group.transport().timeout()),
                tally: StepTally::new(&layout),
                tiles: Box::default(),
                group: self.group.clone(),
                elastic: None,
                was_admitted: false,
                number,
                settings: self.settings,
                kernels: ServerKernels::new(&backend)?,
                backend,
                layout,
                groups,
                loss_scale: 1.0,
                residual_scale: 1.0,
                metadata: BTreeMap::new(),
                memory: None,
                untrained,
                phase: Phase::Whole,
                steps: 0,
            },
        })
    }
}

/// Those of the user's buffers.
pub(super) struct Shapes(Vec<Vec<usize>>);

impl Shapes {
    pub fn give_back(self, error: Error, flat: Vec<Option<Tensor>>) -> Failure {
        let buffers = flat.into_iter().zip(self.0);
        Failure::new(
            error,
            buffers.filter_map(|(flat, shape)| flat?.reshape(shape).ok()),
        )
    }
}
