//! The handle to work that has started.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::engine::{Completion, Engine, Id, LocalMemory, Op, WaitKey};
use crate::waker::WakeState;
use crate::{Error, ErrorKind, Failure, Node, Result, Tensor};

/// The completions of an operation's parts, all of which succeeded.
pub(crate) type Completions<'a> = &'a mut [Completion];
pub(crate) type Finish<T> = fn(&Node, Completions<'_>) -> Result<T>;

/// Work that has started, and goes on whether or not anyone waits for it.
///
/// [`wait`](Self::wait) for it, or `.await` it on any executor. It fails once it has made no
/// progress for the node's [timeout](Node::timeout), unless it is given a [deadline](Self::deadline).
///
/// Dropping the handle cancels it and discards its result, except that sends, writes and notices
/// go on. [`Node::close`] waits for those, and reports one that failed. A notice, an arrival or a
/// peer that it had taken goes back to its queue, but a tensor that it had received is lost: to
/// race a receive against something else, poll it by `&mut`.
#[must_use = "an operation's result says whether it worked"]
pub struct Operation<T> {
    node: Node,
    /// Empty once the result has been taken.
    parts: SmallVec<[Id; 1]>,
    /// So many parts are known to be done.
    done: usize,
    refusal: Option<Error>,
    /// Handed back at the end, in place of the parts' own tensors.
    kept: Option<Box<Tensor>>,
    finish: Finish<T>,
}

impl<T> Operation<T> {
    pub(crate) fn start(node: &Node, op: Op, finish: Finish<T>) -> Self {
        Self::start_all(node, [op], finish)
    }

    /// An operation is large, so the commonest are made where they stay. The engine is locked meanwhile.
    #[inline(always)]
    pub(crate) fn start_in_place(
        node: &Node,
        finish: Finish<T>,
        make: impl FnOnce(&mut Option<Op>),
    ) -> Self {
        let mut operation = Self::new(node, finish);
        operation.add(make);
        operation
    }

    #[inline(always)]
    fn add(&mut self, make: impl FnOnce(&mut Option<Op>)) {
        match self.node.driver().lock() {
            Ok(mut engine) => {
                self.parts.push(engine.start(make));
                engine.look_at_newest_fence();
            }
            Err(error) => self.refusal = Some(error),
        }
    }

    pub(crate) fn start_all(
        node: &Node,
        ops: impl IntoIterator<Item = Op>,
        finish: Finish<T>,
    ) -> Self {
        let mut operation = Self::new(node, finish);
        for op in ops {
            operation.add(|place| *place = Some(op));
        }
        operation
    }

    pub(crate) fn adopt(node: &Node, id: Id, finish: Finish<T>) -> Self {
        let mut operation = Self::new(node, finish);
        operation.parts.push(id);
        operation
    }

    /// An operation that could not start.
    pub(crate) fn refused(node: &Node, error: Error, tensor: Option<Tensor>) -> Self {
        let mut operation = Self::new(node, |_, _| Err(ErrorKind::Cancelled.into()));
        (operation.refusal, operation.kept) = (Some(error), tensor.map(Box::new));
        operation
    }

    fn new(node: &Node, finish: Finish<T>) -> Self {
        Self {
            node: node.clone(),
            parts: SmallVec::new(),
            done: 0,
            refusal: None,
            kept: None,
            finish,
        }
    }

    pub(crate) fn keeping(mut self, tensor: Tensor) -> Self {
        self.kept = Some(Box::new(tensor));
        self
    }

    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    /// For a lasting operation of one part: its id, or why it was refused.
    pub(crate) fn admitted(mut self) -> Result<(Id, Self), Failure> {
        let mut running = None;
        self.each_part(|engine, id| running = Some(id).filter(|_| !engine.ops.is_done(id)));
        match running {
            Some(id) => Ok((id, self)),
            None => Err(self
                .wait_in_place()
                .err()
                .unwrap_or_else(|| Failure::new(ErrorKind::LeaseEnded.into(), []))),
        }
    }

    /// Ends a lasting operation at its owner's wish.
    pub(crate) fn conclude(&self) {
        self.each_part(|engine, id| engine.conclude(id, Instant::now(), self.node.timeout()));
    }

    /// Calls `action` on each part, with the engine locked.
    fn each_part(&self, mut action: impl FnMut(&mut Engine, Id)) {
        if let Ok(mut engine) = self.node.driver().lock() {
            self.parts.iter().for_each(|&id| action(&mut engine, id));
        }
    }

    /// Makes the operation fail with [`ErrorKind::Timeout`] if it has not ended by `at`.
    pub fn deadline(self, at: Instant) -> Self {
        self.each_part(|engine, id| engine.ops.set_deadline(id, Some(at)));
        self
    }

    /// Like [`deadline`](Self::deadline), counted from now. `Duration::MAX` means never.
    pub fn timeout(self, timeout: Duration) -> Self {
        let at = Instant::now().checked_add(timeout);
        self.each_part(|engine, id| engine.ops.set_deadline(id, at));
        self
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        let mut finished = true;
        self.each_part(|engine, id| finished &= engine.ops.is_done(id));
        finished
    }

    /// Works on the operation for at most `time`, and says whether it has
    /// [finished](Self::is_finished). If not, it goes on.
    pub fn wait_for(&self, time: Duration) -> bool {
        let (driver, mut done) = (self.node.driver(), self.done.min(self.parts.len()));
        let ended = driver.wait(Instant::now().checked_add(time), |engine| {
            done += self.parts[done..]
                .iter()
                .take_while(|&&id| engine.ops.attend(id))
                .count();
            (self.parts.get(done)).map_or(Ok(()), |&id| Err(WaitKey::Op(id)))
        });
        ended.is_some() || driver.lock().is_err()
    }

    /// Blocks until the operation ends. This thread does the work meanwhile.
    ///
    /// # Errors
    /// Why it failed, with any tensor that it was given.
    pub fn wait(mut self) -> Result<T, Failure> {
        self.wait_in_place()
    }

    /// Stops the operation, and waits until its memory is free: at most a second, whatever the
    /// peer does. The peer may have had a cancelled send or write all the same.
    ///
    /// # Errors
    /// [`ErrorKind::Cancelled`], unless it had ended already and so keeps its own result.
    pub fn cancel(self) -> Result<T, Failure> {
        self.interrupt();
        self.wait()
    }

    fn interrupt(&self) {
        self.each_part(|engine, id| engine.cancel(id, Instant::now()));
    }

    fn wait_in_place(&mut self) -> Result<T, Failure> {
        let (parts, done) = (&mut self.parts, &mut self.done);
        let mut collected = Collected::empty();
        self.node
            .driver()
            .wait(None, |engine| match collected.take(engine, parts, done) {
                true => Ok(()),
                false => Err(WaitKey::Op(parts[*done])),
            });
        self.result(collected.completions())
    }

    /// Cancels and waits. A panic meanwhile, as in a `tracing` subscriber, must not end a borrow
    /// while a NIC can still write the memory.
    #[cold]
    fn wait_or_abort(&mut self) {
        self.done = 0;
        let waited = panic::catch_unwind(AssertUnwindSafe(|| {
            self.interrupt();
            self.wait_in_place()
        }));
        match waited {
            Ok(result) => drop(result),
            Err(cause) if self.parts.is_empty() => panic::resume_unwind(cause),
            Err(_) => std::process::abort(),
        }
    }

    fn result(&mut self, completions: Completions<'_>) -> Result<T, Failure> {
        if !self.parts.is_empty() {
            // Only a forked child gets here with parts that it could not collect.
            self.parts.clear();
            self.refusal = self.node.driver().lock().err();
        }
        completions.iter_mut().for_each(Completion::verify);
        if let Some(kept) = self.kept.take() {
            let mut kept = LocalMemory::Owned(*kept);
            (completions.iter_mut()).for_each(|it| it.memory = kept.take());
        }
        let first_error = || (completions.iter()).find_map(|it| it.result.as_ref().err().cloned());
        let failed = self.refusal.take().or_else(first_error);
        let finish = std::mem::replace(&mut self.finish, |_, _| Err(ErrorKind::Cancelled.into()));
        let result = failed.map_or_else(|| finish(&self.node, completions), Err);
        result.map_err(|error| {
            let tensors = completions
                .iter_mut()
                .filter_map(|it| it.memory.take_tensor());
            Failure::new(error, tensors)
        })
    }
}

impl Node {
    /// Starts `op` on `tensor`, or else on a new one, and gives that back at the end.
    pub(crate) fn start_on(&self, op: Op, tensor: Option<Tensor>) -> Operation<Tensor> {
        Operation::start(self, op.over(self.destination(tensor)), its_tensor)
    }

    /// Blocks until `op` has finished with `memory`.
    pub(crate) fn run_on(&self, op: Op, memory: LocalMemory) -> Result<()> {
        Ok(Operation::start(self, op.over(memory), nothing).wait()?)
    }
}

/// The completions of an operation's parts. Most operations have one, which is filled where it lies.
struct Collected {
    only: [Completion; 1],
    several: Vec<Completion>,
}

impl Collected {
    #[inline(always)]
    fn empty() -> Self {
        Self {
            only: [Completion::empty()],
            several: Vec::new(),
        }
    }

    /// Takes the parts out of the engine if all are done.
    fn take(
        &mut self,
        engine: &mut Engine,
        parts: &mut SmallVec<[Id; 1]>,
        done: &mut usize,
    ) -> bool {
        while let Some(&id) = parts.get(*done) {
            if !engine.ops.attend(id) {
                return false;
            }
            *done += 1;
        }
        if let [only] = parts[..] {
            engine.collect(only, &mut self.only[0]);
        } else {
            self.several.resize_with(parts.len(), Completion::empty);
            (parts.iter().zip(&mut self.several)).for_each(|(&id, it)| engine.collect(id, it));
        }
        parts.clear();
        true
    }

    /// An operation of no parts has one empty completion.
    fn completions(&mut self) -> Completions<'_> {
        match self.several.is_empty() {
            true => &mut self.only,
            false => &mut self.several,
        }
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Failure>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let (driver, mut collected) = (this.node.driver(), Collected::empty());
        if let Ok(mut engine) = driver.lock()
            && !collected.take(&mut engine, &mut this.parts, &mut this.done)
        {
            // A blocked collective's peer is often only a moment behind, and to wait costs as much.
            let looks = WakeState::is_blocking(context.waker())
                .then(|| driver.looks_at_one_connection(&engine));
            if !(looks.is_some_and(|looks| engine.spin(looks))
                && collected.take(&mut engine, &mut this.parts, &mut this.done))
            {
                engine.wake_when_done(this.parts[this.done], context.waker());
                return Poll::Pending;
            }
        }
        Poll::Ready(this.result(collected.completions()))
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if self.parts.is_empty() {
            return;
        }
        let Ok(mut engine) = self.node.driver().lock() else {
            return;
        };
        let now = Instant::now();
        self.parts.retain(|&mut id| !engine.detach(id, now));
        drop(engine);
        // What is left borrows memory, or has a result with a destructor of its own.
        if !self.parts.is_empty() {
            self.wait_or_abort();
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

pub(crate) fn nothing(_: &Node, _: Completions<'_>) -> Result<()> {
    Ok(())
}

pub(crate) fn its_tensor(_: &Node, completions: Completions<'_>) -> Result<Tensor> {
    match completions[0].memory.take() {
        LocalMemory::Owned(tensor) => Ok(tensor),
        _ => Err(ErrorKind::Cancelled.into()),
    }
}
