//! Making a parameter server on every rank, or on none.

use std::collections::{HashMap, HashSet};

use tensor_transport::{DType, Tensor};

use super::buckets::{allocate, cut};
use super::core::Core;
use super::fingerprint::{Fingerprint, Settings};
use super::layout::{Declared, Layout};
use super::memory::{Private, ServerMemory};
use super::overlap::Overlap;
use super::rule::{DEFAULT_GROUP, ParameterGroup};
use super::untrained::UntrainedStore;
use crate::collective::{Backend, Call, Operand, ServerCall};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::group::GroupGuard;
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
struct Prepared {
    backend: Backend,
    layout: Layout,
    groups: Vec<ParameterGroup>,
    /// For each arena that is in the pool, its buckets' weights and gradients.
    pooled: Vec<Option<[Vec<Tensor>; 2]>>,
    private: Private,
    untrained: UntrainedStore,
    overlap: Option<Overlap>,
}

pub(super) struct ServerSpec<'a> {
    group: &'a Group,
    pub settings: Settings,
    declared: Vec<Declared>,
    arenas: Vec<Arena<'a>>,
    /// The weights and the gradients of each foreign arena in turn.
    buffers: Vec<Tensor>,
    untrained: Vec<(String, tensor_transport::Layout, Box<dyn Initial + 'a>)>,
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
            settings: Settings::new(dtype),
            declared: Vec::new(),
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
            self.problem.get_or_insert(format!(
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
        let problem = match tensor_transport::Layout::new(dtype, shape) {
            Ok(layout) if layout.byte_len() == given => {
                return self.untrained.push((name, layout, initial));
            }
            Ok(layout) => format!("{name:?} is {layout}, but its values have {given} bytes"),
            Err(error) => format!("the shape of {name:?} is refused: {error}"),
        };
        self.problem.get_or_insert(problem);
    }

    pub fn add_foreign(&mut self, tensors: [Tensor; 2], parameters: Vec<(String, Vec<usize>)>) {
        let facts = tensors
            .each_ref()
            .map(|it| (it.layout().clone(), it.is_writable(), it.as_ptr().addr()));
        self.buffers.extend(tensors);
        let Some((first, _)) = parameters.first().cloned() else {
            self.problem
                .get_or_insert("a pair of buffers was given no parameters".into());
            return;
        };
        let dtype = self.settings.dtype;
        self.arenas.push(Arena::Foreign);
        let counts = parameters
            .into_iter()
            .map(|(name, shape)| self.declare(name, shape, true));
        let count = counts.fold(0, usize::saturating_add);
        for (what, (layout, is_writable, address)) in
            ["weights", "gradients"].into_iter().zip(facts)
        {
            let problem = if (layout.dtype(), layout.element_count()) != (dtype, count) {
                format!("is {layout}, but its parameters make {dtype}[{count}]")
            } else if !is_writable {
                "is read-only".into()
            } else if !address.is_multiple_of(dtype.size()) {
                format!("is not aligned for {dtype}")
            } else {
                continue;
            };
            self.problem
                .get_or_insert(format!("the buffer with the {what} of {first:?} {problem}"));
        }
    }

    /// Adds a parameter to the last arena, and returns its number of elements.
    fn declare(&mut self, name: String, shape: Vec<usize>, is_foreign: bool) -> usize {
        if let Err(error) = tensor_transport::Layout::new(self.settings.dtype, &shape) {
            self.problem
                .get_or_insert(format!("the shape of {name:?} is refused: {error}"));
        }
        let declared = Declared {
            name,
            shape,
            arena: self.arenas.len() - 1,
            is_foreign,
            group: None,
            state_names: &[],
        };
        let count = declared.count();
        self.declared.push(declared);
        count
    }

    pub fn build(mut self) -> Result<Core, Failure> {
        let group = self.group;
        let (mut guard, number, prepared) = match self.prepare_on_every_rank() {
            Ok(prepared) => prepared,
            Err(error) => return Err(Failure::new(error, self.buffers)),
        };
        let shapes = Vec::from_iter(self.buffers.iter().map(|it| it.shape().to_vec()));
        let (mut buffers, mut all) = (self.buffers.into_iter(), [Vec::new(), Vec::new()]);
        for (pooled, buckets) in prepared.pooled.into_iter().zip(prepared.layout.arenas()) {
            let mut next = |()| cut(buffers.next().expect("each arena has two"), buckets);
            let parts = pooled.unwrap_or_else(|| [(); 2].map(&mut next));
            (all.iter_mut().zip(parts)).for_each(|(all, parts)| all.extend(parts));
        }
        let [weights, gradients] = all;
        let mut memory = ServerMemory::of(weights, gradients, prepared.private);
        memory.overlap = prepared.overlap;

        let (backend, layout, mut untrained) =
            (prepared.backend, prepared.layout, prepared.untrained);
        let (call, mut at_risk) = (Call::of_server(ServerCall::Build, number, 0), None);
        let tensors = memory.weights.iter_mut().chain([&mut untrained.buffer]);
        let adopted = tensors.enumerate().try_for_each(|(bucket, tensor)| {
            adopt_leaders(&mut guard, call, tensor)
                .inspect_err(|_| at_risk = Some(bucket).filter(|_| group.rank() != 0))
        });
        if let Err(error) = adopted.and_then(|()| widen_own_weights(&backend, &layout, &mut memory))
        {
            guard.abort(call, &error);
            let at_risk = at_risk.filter(|_| !guard.await_release());
            let buffers = memory
                .into_buffers(&layout, at_risk)
                .into_iter()
                .zip(shapes);
            let buffers = buffers.filter_map(|(flat, shape)| flat?.reshape(shape).ok());
            return Err(Failure::new(error, buffers));
        }
        Ok(Core::new(
            group.clone(),
            number,
            (self.settings, backend),
            layout,
            prepared.groups,
            (memory, untrained),
        ))
    }

    /// Also returns the server's number.
    fn prepare_on_every_rank(&mut self) -> Result<(GroupGuard<'a>, u32, Prepared)> {
        let mut guard = self.group.guard()?;
        let number = self.group.number_a_server();
        let call = Call::of_server(ServerCall::Build, number, 0);
        let groups = self.assign_groups();
        let fingerprint = self.fingerprint(groups.as_deref().unwrap_or_default());
        let encoded = postcard::to_stdvec(&fingerprint).expect("a fingerprint always serializes");
        let leaders = postcard::from_bytes(&guard.bytes_of_rank(call, 0, encoded)?);

        let prepared = groups.and_then(|groups| {
            self.problem.take().map_or(Ok(()), Err)?;
            self.settings.validate()?;
            let backend = self.choose_backend(&groups)?;
            let (declared, group) = (std::mem::take(&mut self.declared), self.group);
            let layout = Layout::new(declared, &self.settings, group.rank(), group.size())?;
            let (mut seen, mut names) = (HashSet::new(), self.untrained.iter().map(|it| &it.0));
            if let Some(name) = names.find(|&it| layout.find(it).is_ok() || !seen.insert(it)) {
                return Err(format!("two tensors are named {name:?}"));
            }
            fingerprint.compare(&leaders.map_err(|_| "rank 0's settings cannot be read")?)?;
            (self.allocate(backend, layout, groups, number)).map_err(|error| error.to_string())
        });
        let refuse = |rank, problem| Error::Build { rank, problem };
        let prepared = guard.on_every_rank(call, prepared, refuse)?;
        Ok((guard, number, prepared))
    }

    /// Tells each parameter its group, and returns the groups.
    fn assign_groups(&mut self) -> Result<Vec<ParameterGroup>, String> {
        let mut groups = Vec::from_iter(self.default_group.take());
        let default = groups.first().map(|_| 0);
        let mut members = HashMap::new();
        for (group, names) in self.groups.drain(..) {
            if group.name == DEFAULT_GROUP || groups.iter().any(|other| other.name == group.name) {
                return Err(format!(
                    "the name {:?} is taken by another parameter group",
                    group.name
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
        for declared in &mut self.declared {
            declared.group = members.remove(&declared.name).or(default);
            declared.state_names = declared
                .group
                .map_or(&[], |group| groups[group].state_names);
        }
        match members.into_iter().min() {
            Some((name, group)) => Err(format!(
                "the parameter group {:?} has {name:?}, which is no parameter",
                groups[group].name
            )),
            None => Ok(groups),
        }
    }

    fn fingerprint(&self, groups: &[ParameterGroup]) -> Fingerprint {
        let mut fingerprint = Fingerprint::of(&self.settings);
        let describe = |it: &ParameterGroup| {
            format!(
                "{:?} with {} at {:?}, keeping {:?}",
                it.name, it.description, it.learning_rate, it.state_names
            )
        };
        fingerprint.add_all("optimizer", groups.iter().map(describe));
        let describe = |it: &Declared| {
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
        fingerprint.add_all("parameter", self.declared.iter().map(describe));
        let untrained = self.untrained.iter();
        let untrained = untrained.map(|(name, layout, _)| format!("{name:?}, {layout}"));
        fingerprint.add_all("untrained tensor", untrained);
        fingerprint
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
        if let Some(group) = groups
            .iter()
            .find(|group| group.formula.is_none() && !self.settings.is_on_host())
        {
            return Err(format!(
                "a GPU has no kernel for {}; run it yourself between sum_gradients and hand_out_weights",
                group.description
            ));
        }
        Backend::at(location).map_err(|error| error.to_string())
    }

    fn allocate(
        &mut self,
        backend: Backend,
        layout: Layout,
        groups: Vec<ParameterGroup>,
        number: u32,
    ) -> Result<Prepared> {
        let (pool, dtype) = (backend.pool(self.group.transport()), self.settings.dtype);
        let layouts = self.untrained.iter().map(|it| (it.0.clone(), it.1.clone()));
        let mut untrained = UntrainedStore::new(pool, layouts)?;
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
                DeviceSliceMut::of(bucket, layout.stored(&parameter.range))?
                    .write(initial.bytes())?;
            }
            pooled.push(Some([weights, allocate(pool, dtype, buckets)?]));
        }
        let overlap = || Overlap::new(self.group, number, self.settings, &layout);
        Ok(Prepared {
            private: Private::new(pool, &layout, self.settings.compresses)?,
            overlap: (self.group.size() > 1).then(overlap).transpose()?,
            backend,
            layout,
            groups,
            pooled,
            untrained,
        })
    }
}

/// Gives `tensor` rank 0's values. If that fails, a peer may still write it, except on rank 0.
fn adopt_leaders(guard: &mut GroupGuard<'_>, call: Call, tensor: &mut Tensor) -> Result<()> {
    guard.run(call, async |executor| {
        (executor.broadcast(call, Operand::of(tensor), 0)).await
    })
}

/// Makes the master weights.
fn widen_own_weights(backend: &Backend, layout: &Layout, memory: &mut ServerMemory) -> Result<()> {
    let precision = layout.precision;
    for parameter in layout
        .parameters
        .iter()
        .filter(|it| precision.is_mixed() && !it.own.is_empty())
    {
        let stored = DeviceSlice::of(
            &memory.weights[parameter.bucket],
            layout.stored(&parameter.own),
        )?;
        let master = DeviceSliceMut::of(
            &mut memory.state,
            parameter.row(precision, 0, &parameter.own),
        )?;
        // SAFETY: both are borrowed, at the server's backend, and hold the rank's own elements.
        unsafe {
            backend.fold(
                &precision.widening(),
                &[stored.as_ptr()],
                &[master.as_ptr()],
                parameter.own.len(),
            )
        }?;
    }
    Ok(())
}
