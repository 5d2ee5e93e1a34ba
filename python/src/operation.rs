//! A call that has started, of any kind.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tensorverbs::Collective;
use tensorverbs::tensor_transport::interrupt::INTERVAL;

use crate::blocking::{Seconds, is_main_thread};
use crate::error::{Error, Result};
use crate::wakeups::Wakeups;

/// The library's two kinds of handle.
pub trait Started:
    Future<Output = Result<Self::Value, Self::Failure>> + Unpin + Send + 'static
{
    type Value;
    type Failure: Into<Error>;

    fn wait_for(&self, time: Duration) -> bool;

    /// Gives the handle back if the call cannot be cancelled.
    fn cancel(self) -> Result<Self::Output, Self>
    where
        Self: Sized;
}

impl<T: 'static> Started for tensorverbs::Operation<T> {
    type Value = T;
    type Failure = tensorverbs::Failure;

    fn wait_for(&self, time: Duration) -> bool {
        if time.is_zero() {
            self.is_finished()
        } else {
            self.wait_for(time)
        }
    }

    fn cancel(self) -> Result<Self::Output, Self> {
        Ok(self.cancel())
    }
}

impl<T: 'static> Started for Collective<T> {
    type Value = T;
    type Failure = tensorverbs::GroupFailure;

    fn wait_for(&self, time: Duration) -> bool {
        if time.is_zero() {
            self.is_finished()
        } else {
            self.wait_for(time)
        }
    }

    fn cancel(self) -> Result<Self::Output, Self> {
        Err(self)
    }
}

/// Makes the result, once there is the GIL to do so.
type Ending = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

enum Step<'a> {
    Wait(Duration),
    Wake(&'a Waker),
    Cancel,
}

enum State {
    Running(Box<dyn FnMut(Step<'_>) -> Option<Ending> + Send>),
    Ended(Option<Ending>),
}

/// A call that has started. `wait` for it, or `await` it.
///
/// Dropping it cancels a receive or a read. Collectives, sends and writes go on.
#[pyclass(frozen, generic, module = "tensorverbs")]
pub struct Operation {
    /// Only a thread that has let go of the GIL waits for it.
    state: Mutex<State>,
    result: PyOnceLock<PyResult<Py<PyAny>>>,
    awaiters: OnceLock<Arc<Awaiters>>,
}

/// A call wakes only the latest waker that it was given, and several tasks may await it.
#[derive(Default)]
struct Awaiters(Mutex<Vec<Waker>>);

impl Wake for Awaiters {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *self.0.lock());
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Operation {
    /// `finish` runs without the GIL, in the first thread that finds the call ended.
    pub fn new<S: Started, R>(
        started: S,
        finish: impl FnOnce(S::Value) -> Result<R> + Send + 'static,
    ) -> Self
    where
        R: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let mut parts = Some((started, finish));
        let advance = move |step: Step<'_>| -> Option<Ending> {
            let (mut started, finish) = parts.take()?;
            let poll =
                |started: &mut S, waker| Pin::new(started).poll(&mut Context::from_waker(waker));
            let outcome = match step {
                Step::Wait(time) if !started.wait_for(time) => Err(started),
                Step::Cancel => started.cancel(),
                Step::Wait(_) | Step::Wake(_) => {
                    let waker = if let Step::Wake(waker) = step {
                        waker
                    } else {
                        Waker::noop()
                    };
                    match poll(&mut started, waker) {
                        Poll::Ready(outcome) => Ok(outcome),
                        Poll::Pending => Err(started),
                    }
                }
            };
            match outcome {
                Ok(outcome) => {
                    let result = outcome.map_err(Into::into).and_then(finish);
                    Some(Box::new(|py| result?.into_py_any(py)))
                }
                Err(started) => {
                    parts = Some((started, finish));
                    None
                }
            }
        };
        Self {
            state: Mutex::new(State::Running(Box::new(advance))),
            result: PyOnceLock::new(),
            awaiters: OnceLock::new(),
        }
    }

    /// Says whether the call has ended. The GIL is released.
    fn advance(&self, timeout: Duration, step: Step<'_>) -> bool {
        let Some(mut state) = self.state.try_lock_for(timeout) else {
            return false;
        };
        if let State::Running(advance) = &mut *state
            && let Some(ending) = advance(step)
        {
            *state = State::Ended(Some(ending));
        }
        let has_ended = matches!(*state, State::Ended(_));
        parking_lot::MutexGuard::unlock_fair(state);
        has_ended
    }

    fn await_end(&self, py: Python<'_>, time: Duration) -> PyResult<bool> {
        if self.result.get(py).is_some() {
            return Ok(true);
        }
        let until = Instant::now().checked_add(time);
        let left = |until: Instant| until.saturating_duration_since(Instant::now());
        let left = || until.map_or(INTERVAL, left).min(INTERVAL);
        // Another thread must not take the GIL back before it has to: the interpreter may be gone.
        let wait = || loop {
            let time = left();
            let has_ended = self.advance(time, Step::Wait(time));
            if has_ended || time.is_zero() || is_main_thread() {
                return has_ended;
            }
        };
        while !py.detach(wait) {
            py.check_signals()?;
            if left().is_zero() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The call has ended, so nobody holds its state for long.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let result = self.result.get_or_init(py, || {
            let ending = match &mut *self.state.lock() {
                State::Ended(ending) => ending.take(),
                State::Running(_) => None,
            };
            ending.expect("the result is made once, after the end")(py)
        });
        match result {
            Ok(value) => Ok(value.clone_ref(py)),
            // The traceback of one that was raised would hold the frames that hold this operation.
            Err(error) => {
                let copy = py
                    .import("copy")?
                    .call_method1("copy", (error.value(py),))?;
                Err(PyErr::from_value(copy))
            }
        }
    }
}

/// The result of a call that gives none.
pub fn nothing<T>(_: T) -> Result<Option<bool>> {
    Ok(None)
}

#[pymethods]
impl Operation {
    /// Blocks until the call ends, and returns its result or raises its error.
    ///
    /// After `timeout` seconds it raises `TimeoutError`, and the call goes on, as it does after Ctrl-C.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let time = timeout.map_or(Duration::MAX, |it| it.0);
        match self.await_end(py, time)? {
            true => self.result(py),
            false => Err(Error::Own(
                "TimeoutError",
                format!("the call has not ended within {time:?}"),
            )
            .into()),
        }
    }

    /// Whether `wait` would return at once. It first waits for that for at most `timeout` seconds.
    #[pyo3(signature = (timeout=Seconds(Duration::ZERO)))]
    fn done(&self, py: Python<'_>, timeout: Seconds) -> PyResult<bool> {
        self.await_end(py, timeout.0)
    }

    /// Stops a transfer that has not ended, whose `wait` then raises `AbortedError`. A collective goes on.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.advance(Duration::MAX, Step::Cancel));
    }

    /// Has `wakeups` report `token` when the call may have ended, or returns true if it has.
    fn _wake(&self, py: Python<'_>, wakeups: &Wakeups, token: u64) -> bool {
        let awaiters = self.awaiters.get_or_init(Arc::default);
        awaiters.0.lock().push(wakeups.waker(token));
        let waker = awaiters.clone().into();
        py.detach(|| self.advance(Duration::MAX, Step::Wake(&waker)))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let awaiting = this.py().import("tensorverbs._awaiting")?;
        awaiting
            .call_method1("result_of", (this,))?
            .call_method0("__await__")
    }
}
