//! Streams and events. There is no thread: work that is due runs when a call asks about any work.

use std::collections::VecDeque;
use std::sync::MutexGuard;
use std::thread;
use std::time::{Duration, Instant};

use crate::copies::Work;
use crate::settings::SETTINGS;
use crate::state::{Device, State, current, state};
use crate::status::{Out, Outcome, Status, answer, require};

const FIRST_STREAM: usize = 0x5000_0000;
const FIRST_EVENT: usize = 0xe000_0000;
/// The handles up to this one name a default stream.
const PER_THREAD_STREAM: usize = 2;

pub(crate) struct Stream {
    device: Device,
    delay: Duration,
    is_default: bool,
    is_destroyed: bool,
    /// When the last work that was queued is due.
    busy_until: Instant,
    work: VecDeque<(Instant, Work)>,
}

pub(crate) struct Event {
    device: Device,
    /// When the work before it is due.
    due: Instant,
}

impl State {
    fn add_stream(&mut self, device: Device, delay: Duration, is_default: bool) -> usize {
        self.streams.push(Stream {
            device,
            delay,
            is_default,
            is_destroyed: false,
            busy_until: Instant::now(),
            work: VecDeque::with_capacity(64),
        });
        self.streams.len() - 1
    }

    fn stream(&mut self, device: Device, handle: usize) -> Outcome<&mut Stream> {
        let index = if handle <= PER_THREAD_STREAM {
            let default = self
                .streams
                .iter()
                .position(|it| it.is_default && it.device == device);
            default.unwrap_or_else(|| self.add_stream(device, SETTINGS.stream_delay, true))
        } else {
            handle.wrapping_sub(FIRST_STREAM)
        };
        let stream = self
            .streams
            .get_mut(index)
            .filter(|it| !it.is_destroyed && it.device == device);
        stream.ok_or(Status::InvalidHandle)
    }

    fn event(&mut self, device: Device, handle: usize) -> Outcome<&mut Event> {
        let event = self.events.get_mut(handle.wrapping_sub(FIRST_EVENT));
        event
            .filter(|it| it.device == device)
            .ok_or(Status::InvalidHandle)
    }

    pub(crate) fn enqueue(&mut self, device: Device, handle: usize, work: Work) -> Outcome {
        let stream = self.stream(device, handle)?;
        stream.busy_until = Instant::now() + stream.delay;
        stream.work.push_back((stream.busy_until, work));
        Ok(())
    }

    /// Runs the work that is due by `time`, the earliest first.
    fn run_until(&mut self, time: Instant) {
        loop {
            let fronts = self
                .streams
                .iter_mut()
                .filter_map(|it| Some((it.work.front()?.0, it)));
            let Some((_, stream)) = fronts
                .filter(|(due, _)| *due <= time)
                .min_by_key(|(due, _)| *due)
            else {
                return;
            };
            let (_, work) = stream.work.pop_front().expect("it has a front");
            work.run(self);
        }
    }

    fn last_due(&self) -> Option<Instant> {
        self.streams
            .iter()
            .filter_map(|it| Some(it.work.back()?.0))
            .max()
    }
}

fn finish_until(time: Instant) -> MutexGuard<'static, State> {
    thread::sleep(time.saturating_duration_since(Instant::now()));
    let mut state = state();
    state.run_until(time);
    state
}

/// Waits for all work, and keeps the lock so that there is no more.
pub(crate) fn finish_all() -> MutexGuard<'static, State> {
    let due = state().last_due();
    let mut state = finish_until(due.unwrap_or_else(Instant::now));
    // What other threads have queued meanwhile runs early, so that they cannot starve this one.
    if let Some(due) = state.last_due() {
        state.run_until(due);
    }
    state
}

/// For the calls that wait for the whole device.
pub(crate) fn current_when_idle() -> Outcome<(MutexGuard<'static, State>, Device)> {
    let device = current()?.1;
    Ok((finish_all(), device))
}

fn create_stream(out: Out<'_, usize>, flags: u32, priority: i32) -> Outcome {
    let (mut state, device) = current()?;
    // The double does not model streams that wait for the default one.
    require(flags == 1, Status::NotSupported)?;
    let delay = if priority < 0 {
        SETTINGS.urgent_delay
    } else {
        SETTINGS.stream_delay
    };
    answer(out, FIRST_STREAM + state.add_stream(device, delay, false))
}

fn query(due: impl FnOnce(&mut State, Device) -> Outcome<Instant>) -> Outcome {
    let (mut state, device) = current()?;
    let due = due(&mut state, device)?;
    require(due <= Instant::now(), Status::NotReady)?;
    state.run_until(due);
    state.faults[device].map_or(Ok(()), Err)
}

fn synchronize(due: impl FnOnce(&mut State, Device) -> Outcome<Instant>) -> Outcome {
    let (mut state, device) = current()?;
    let due = due(&mut state, device)?;
    drop(state);
    finish_until(due).faults[device].map_or(Ok(()), Err)
}

entry_points! {
    fn cuStreamCreate(out: Out<'_, usize>, flags: u32) {
        create_stream(out, flags, 0)
    }

    fn cuStreamCreateWithPriority(out: Out<'_, usize>, flags: u32, priority: i32) {
        create_stream(out, flags, priority)
    }

    fn cuStreamDestroy_v2(handle: usize) {
        let (mut state, device) = current()?;
        require(handle > PER_THREAD_STREAM, Status::InvalidHandle)?;
        state.stream(device, handle)?.is_destroyed = true;
        Ok(())
    }

    fn cuStreamQuery(handle: usize) {
        query(|state, device| Ok(state.stream(device, handle)?.busy_until))
    }

    fn cuStreamSynchronize(handle: usize) {
        synchronize(|state, device| Ok(state.stream(device, handle)?.busy_until))
    }

    fn cuCtxSynchronize() {
        current_when_idle().map(drop)
    }

    fn cuEventCreate(out: Out<'_, usize>, flags: u32) {
        let (mut state, device) = current()?;
        require(flags < 8, Status::InvalidValue)?;
        state.events.push(Event { device, due: Instant::now() });
        answer(out, FIRST_EVENT + state.events.len() - 1)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let (mut state, device) = current()?;
        let due = state.stream(device, stream)?.busy_until;
        state.event(device, event)?.due = due;
        Ok(())
    }

    fn cuEventQuery(event: usize) {
        query(|state, device| Ok(state.event(device, event)?.due))
    }

    fn cuEventSynchronize(event: usize) {
        synchronize(|state, device| Ok(state.event(device, event)?.due))
    }
}
