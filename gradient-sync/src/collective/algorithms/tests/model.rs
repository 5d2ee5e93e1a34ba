//! Runs every rank's schedule on one thread, over memory of symbolic cells.
//!
//! Each rank runs until it blocks, so senders get as far ahead as the schedule lets them. A read
//! takes its value as early as it may, and its source must still hold that when the reader first
//! needs it. So bytes that are announced too soon or overwritten too soon both show.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use crate::collective::schedule::{
    Action, BufferId, DEPTH, Reduce, Round, Schedule, Slice, Values,
};
use crate::tree::Tree;

/// An expression's hash, which depends on the order and the grouping of its terms.
pub type Value = u64;

pub fn mix(left: Value, right: Value) -> Value {
    let mixed = (left.rotate_left(23) ^ right).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_add(left)
}

/// Combines as the kernels do.
pub fn along_tree(values: &[Value]) -> Value {
    fn subtree(values: &[Value], tree: Tree, leaves: Range<usize>) -> Value {
        let middle = leaves.start.midpoint(leaves.end);
        match leaves.len() {
            1 => values[tree.ranks_of(middle)]
                .iter()
                .copied()
                .reduce(mix)
                .unwrap(),
            _ => mix(
                subtree(values, tree, leaves.start..middle),
                subtree(values, tree, middle..leaves.end),
            ),
        }
    }
    let tree = Tree::new(values.len());
    subtree(values, tree, 0..tree.leaves())
}

pub fn rounded(sum: Value) -> Value {
    mix(sum, 1)
}

/// What a kernel with no sources makes of an element.
pub fn made(element: usize) -> Value {
    mix(2, element as u64)
}

#[derive(Clone, Copy)]
pub struct Rules {
    /// Bytes in a cell, which is an element. A partial result has one cell or two.
    pub cell: usize,
    pub eager_limit: usize,
    /// Whether what is exposed for writing is written, as a link may decline.
    pub writes: bool,
    pub runs_last_rank_first: bool,
}

/// What one rank has done, beside the consistency check.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub peers: BTreeSet<usize>,
    /// With the leases.
    pub messages: usize,
    pub transfers: usize,
    pub bytes_in_messages: usize,
    pub bytes_read: usize,
    pub bytes_written: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Pending {
    Nothing,
    /// From this rank's cell.
    Read(u32, u32),
    /// A peer may write it at any time until the call ends.
    Write,
}

pub struct Rank {
    pub traffic: Traffic,
    pub rounds: usize,
    memory: Vec<Value>,
    initial: Vec<Value>,
    pending: Vec<Pending>,
    /// The cells of the input, the output and the scratch buffer.
    buffers: [Range<usize>; 3],
    program: Round,
    /// The positions of the actions that start a round.
    round_starts: Vec<usize>,
    next: usize,
    has_checked: bool,
    exposed: HashMap<(usize, BufferId), (Range<usize>, bool)>,
    attached: HashSet<(usize, BufferId)>,
    fetched: HashMap<(usize, BufferId), VecDeque<Slice>>,
}

impl Rank {
    /// `memory` holds `input` and `output`, which may overlap.
    pub fn new(
        schedule: &dyn Schedule,
        rules: Rules,
        mut memory: Vec<Value>,
        [input, output]: [Range<usize>; 2],
    ) -> Self {
        let scratch = memory.len()..memory.len() + schedule.scratch_len() / rules.cell;
        memory.resize(scratch.end, 0);
        let mut program = Round::default();
        schedule.setup(&mut program);
        let mut round_starts = Vec::new();
        for index in 0..schedule.rounds() {
            round_starts.push(program.actions.len());
            schedule.round(index, &mut program);
        }
        Self {
            traffic: Traffic::default(),
            rounds: schedule.rounds(),
            initial: memory.clone(),
            pending: vec![Pending::Nothing; memory.len()],
            memory,
            buffers: [input, output, scratch],
            program,
            round_starts,
            next: 0,
            has_checked: false,
            exposed: HashMap::default(),
            attached: HashSet::default(),
            fetched: HashMap::default(),
        }
    }

    pub fn output(&self) -> &[Value] {
        &self.memory[self.buffers[1].clone()]
    }

    /// Whether the input is as it was, where it is not the output.
    pub fn has_kept_input(&self) -> bool {
        let mut cells = self.buffers[0].clone();
        cells.all(|it| self.buffers[1].contains(&it) || self.memory[it] == self.initial[it])
    }
}

pub struct Model {
    pub ranks: Vec<Rank>,
    /// The bytes that have gone from one rank to another.
    pub moved: HashMap<(usize, usize), usize>,
    rules: Rules,
    /// By sender, receiver and the sender's buffer. Signals have none.
    streams: HashMap<(usize, usize, Option<BufferId>), VecDeque<Value>>,
    checked: usize,
    awake: Vec<usize>,
}

impl Model {
    /// Panics on a deadlock, a race or an action out of bounds.
    pub fn run(ranks: Vec<Rank>, rules: Rules) -> Self {
        let mut model = Self {
            awake: (0..ranks.len()).collect(),
            ranks,
            moved: HashMap::default(),
            rules,
            streams: HashMap::default(),
            checked: 0,
        };
        while let Some(rank) = model.awake.pop() {
            while let Some(action) = model.ranks[rank]
                .program
                .actions
                .get(model.ranks[rank].next)
                && model.perform(rank, action.clone()).is_some()
            {
                model.ranks[rank].next += 1;
            }
        }
        for rank in 0..model.ranks.len() {
            let own = &model.ranks[rank];
            assert_eq!(own.program.actions.len(), own.next, "rank {rank} is stuck");
            assert!(own.has_checked && own.fetched.values().all(VecDeque::is_empty));
            let is_attached =
                |&(to, buffer): &(usize, _)| model.ranks[to].attached.contains(&(rank, buffer));
            assert!(own.exposed.keys().all(is_attached));
            (0..own.memory.len()).for_each(|cell| model.finish_read(rank, cell));
        }
        assert!(model.streams.values().all(VecDeque::is_empty));
        model
    }

    fn within(&self, cells: &Range<usize>, slice: Slice) -> Range<usize> {
        let cell = self.rules.cell;
        assert!(slice.start.is_multiple_of(cell) && slice.len.is_multiple_of(cell));
        let start = cells.start + slice.start / cell;
        assert!(
            start + slice.len / cell <= cells.end,
            "{slice:?} is outside"
        );
        start..start + slice.len / cell
    }

    fn own_cells(&self, rank: usize, slice: Slice) -> Range<usize> {
        assert_eq!(slice.rank, rank);
        self.within(&self.ranks[rank].buffers[slice.buffer as usize - 1], slice)
    }

    /// The cells of a rank's own slice, once no transfer is in their way.
    fn claim(&mut self, rank: usize, slice: Slice) -> Range<usize> {
        let cells = self.own_cells(rank, slice);
        for cell in cells.clone() {
            assert!(
                self.ranks[rank].pending[cell] != Pending::Write,
                "{slice:?} may be on its way"
            );
            self.finish_read(rank, cell);
        }
        cells
    }

    fn finish_read(&mut self, rank: usize, cell: usize) {
        let pending = std::mem::replace(&mut self.ranks[rank].pending[cell], Pending::Nothing);
        if let Pending::Read(from, source) = pending {
            let now = self.ranks[from as usize].memory[source as usize];
            assert_eq!(
                now, self.ranks[rank].memory[cell],
                "rank {rank} races with rank {from}"
            );
        }
    }

    fn remote_cells(&self, rank: usize, slice: Slice) -> Range<usize> {
        assert!(
            self.ranks[rank]
                .attached
                .contains(&(slice.rank, slice.buffer))
        );
        self.within(
            &self.ranks[slice.rank].exposed[&(rank, slice.buffer)].0,
            slice,
        )
    }

    fn is_written(&self, owner: usize, buffer: BufferId, by: usize) -> bool {
        let exposed = self.ranks[owner].exposed.get(&(by, buffer));
        self.rules.writes && exposed.is_some_and(|it| it.1)
    }

    /// The values of cells that are said to have been ready from the start.
    fn ready(&self, rank: usize, slice: Slice) -> Vec<Value> {
        let (cells, owner) = (self.remote_cells(rank, slice), &self.ranks[slice.rank]);
        assert_eq!(owner.memory[cells.clone()], owner.initial[cells.clone()]);
        owner.memory[cells].to_vec()
    }

    fn traffic(&mut self, rank: usize, peer: usize) -> &mut Traffic {
        assert_ne!(rank, peer);
        self.ranks[rank].traffic.peers.insert(peer);
        &mut self.ranks[rank].traffic
    }

    fn count_read(&mut self, rank: usize, from: Slice) {
        *self.moved.entry((from.rank, rank)).or_default() += from.len;
        let traffic = self.traffic(rank, from.rank);
        traffic.transfers += 1;
        traffic.bytes_read += from.len;
    }

    fn start_read(&mut self, rank: usize, from: Slice, to: Slice, values: Vec<Value>) {
        assert_eq!(from.len, to.len);
        let (sources, cells) = (self.remote_cells(rank, from), self.claim(rank, to));
        for ((source, cell), value) in sources.zip(cells).zip(values) {
            self.ranks[rank].memory[cell] = value;
            self.ranks[rank].pending[cell] = Pending::Read(from.rank as u32, source as u32);
        }
        self.count_read(rank, from);
    }

    /// `None` if the rank must wait.
    fn perform(&mut self, rank: usize, action: Action) -> Option<()> {
        let is_early = matches!(
            action,
            Action::Expose(..) | Action::Send { .. } | Action::Check(_)
        );
        assert!(
            is_early || self.checked == self.ranks.len(),
            "{action:?} precedes the check"
        );
        match action {
            Action::Expose(slice, to, is_writable) => {
                let exposed = (self.own_cells(rank, slice), is_writable);
                assert!(
                    self.ranks[rank]
                        .exposed
                        .insert((to, slice.buffer), exposed)
                        .is_none()
                );
                self.traffic(rank, to).messages += 1;
            }
            Action::Check(_) => {
                if !std::mem::replace(&mut self.ranks[rank].has_checked, true) {
                    self.checked += 1;
                    if self.checked == self.ranks.len() {
                        self.awake = (0..self.checked).collect();
                        if !self.rules.runs_last_rank_first {
                            self.awake.reverse();
                        }
                    }
                    return None;
                }
                return (self.checked == self.ranks.len()).then_some(());
            }
            Action::Attach(from, buffer, _) => {
                assert!(self.ranks[from].exposed.contains_key(&(rank, buffer)));
                assert!(self.ranks[rank].attached.insert((from, buffer)));
                self.traffic(rank, from);
            }
            Action::Send { from, to } => {
                let own = &self.ranks[rank];
                let has_sequel = own.program.has_sequel(own.next);
                let ends_round = own.round_starts.binary_search(&(own.next + 1)).is_ok();
                self.send(rank, from, to, has_sequel && !ends_round);
            }
            Action::Recv { from, to } if self.is_written(rank, to.buffer, from.rank) => {
                let cells = self.claim(rank, to);
                self.ranks[rank].pending[cells].fill(Pending::Write);
            }
            Action::Recv { from, to } => {
                let stream = self
                    .streams
                    .get_mut(&(from.rank, rank, Some(from.buffer)))?;
                let count = Some(to.len / self.rules.cell).filter(|&it| it <= stream.len())?;
                let values = Vec::from_iter(stream.drain(..count));
                if self.ranks[rank]
                    .attached
                    .contains(&(from.rank, from.buffer))
                {
                    self.start_read(rank, from, to, values);
                } else {
                    let cells = self.claim(rank, to);
                    self.ranks[rank].memory[cells].copy_from_slice(&values);
                    self.traffic(rank, from.rank);
                }
            }
            Action::Read { from, to } => self.start_read(rank, from, to, self.ready(rank, from)),
            Action::Fetch(from) => {
                self.ready(rank, from);
                self.count_read(rank, from);
                let ring = self.ranks[rank]
                    .fetched
                    .entry((from.rank, from.buffer))
                    .or_default();
                ring.push_back(from);
                assert!(ring.len() <= DEPTH);
            }
            Action::Copy { from, to } => {
                assert_eq!(from.len, to.len);
                let (from, to) = (self.claim(rank, from), self.claim(rank, to));
                self.ranks[rank].memory.copy_within(from, to.start);
            }
            Action::Reduce(action) => self.reduce(rank, &action),
            Action::Signal(to) => {
                self.streams
                    .entry((rank, to, None))
                    .or_default()
                    .push_back(0);
                self.traffic(rank, to).messages += 1;
                self.awake.push(to);
            }
            Action::Await(from) => drop(self.streams.get_mut(&(from, rank, None))?.pop_front()?),
        }
        Some(())
    }

    fn send(&mut self, rank: usize, from: Slice, to: Slice, has_sequel: bool) {
        let cells = self.claim(rank, from);
        let values = self.ranks[rank].memory[cells].to_vec();
        let is_exposed = self.ranks[rank]
            .exposed
            .contains_key(&(to.rank, from.buffer));
        let (is_written, limit) = (
            self.is_written(to.rank, to.buffer, rank),
            self.rules.eager_limit,
        );
        if is_written || !is_exposed {
            *self.moved.entry((rank, to.rank)).or_default() += from.len;
        }
        let traffic = self.traffic(rank, to.rank);
        if is_written {
            traffic.transfers += 1;
            traffic.bytes_written += from.len;
            let cells = self.remote_cells(rank, to);
            return self.ranks[to.rank].memory[cells].copy_from_slice(&values);
        }
        if is_exposed {
            traffic.messages += usize::from(!has_sequel);
        } else {
            traffic.messages += from.len.div_ceil(limit);
            traffic.bytes_in_messages += from.len;
        }
        let stream = self.streams.entry((rank, to.rank, Some(from.buffer)));
        stream.or_default().extend(values);
        self.awake.push(to.rank);
    }

    fn reduce(&mut self, rank: usize, action: &Reduce) {
        let (slices, count) = (&self.ranks[rank].program.slices, action.elements.len());
        let [sources, targets] =
            [&action.sources, &action.targets].map(|it| slices[it.clone()].to_vec());
        let sources = Vec::from_iter(sources.into_iter().map(|source| {
            if source.rank == rank {
                let cells = self.claim(rank, source);
                return self.ranks[rank].memory[cells].to_vec();
            }
            let ring = self.ranks[rank]
                .fetched
                .get_mut(&(source.rank, source.buffer));
            assert_eq!(ring.and_then(VecDeque::pop_front), Some(source));
            self.ready(rank, source)
        }));
        let cells = self.claim(rank, targets[0]);
        let width = cells.len() / count;
        assert!(
            cells.len() == count || action.gives == Values::Partial && cells.len() == 2 * count
        );
        for (index, element) in action.elements.clone().enumerate() {
            let term = |source: &Vec<Value>| match source[index * source.len() / count..] {
                [value, ..] if source.len() == count => value,
                [value, check, ..] if action.takes == Values::Partial && check == !value => value,
                _ => panic!("{action:?} has a source of the wrong form"),
            };
            let value = match (Vec::from_iter(sources.iter().map(term)), action.gives) {
                (terms, _) if terms.is_empty() => made(element),
                (terms, Values::Partial) => along_tree(&terms),
                (terms, Values::Final) => rounded(along_tree(&terms)),
            };
            let place = &mut self.ranks[rank].memory[cells.start + index * width..][..width];
            place.copy_from_slice(&[value, !value][..width]);
        }
        (targets[1..].iter()).for_each(|&to| self.send(rank, targets[0], to, false));
    }
}
