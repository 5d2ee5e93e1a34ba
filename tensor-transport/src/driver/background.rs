//! The background thread: it sets connections up, and drives the engine while nobody else does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::setups::Setups;
use super::{Background, Shared, wakeup};

/// How long waiters must have been away before this thread takes over.
const NAP: Duration = Duration::from_millis(1);
/// How long it keeps driving without work, since waking it costs the peer a system call.
const STAY_AWAKE: Duration = Duration::from_micros(50);

/// Ends every operation if the thread panics, as in a `tracing` subscriber, so that none hangs.
struct LastResort<'a>(&'a Shared);

impl Drop for LastResort<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.stop_listening();
            let mut engine = self.0.lock_quietly();
            engine.close(Instant::now());
            engine.disconnect();
        }
    }
}

pub(super) fn run(shared: &Shared) {
    let _last_resort = LastResort(shared);
    let mut setups = Setups::new(shared);
    let (mut mode, mut passes) = (Background::Busy, 0);
    let (mut is_notified, mut needs_service) = (false, false);
    let mut last_work = Instant::now();
    loop {
        crate::tensor::free_unused();
        let now = Instant::now();
        let latest = shared.passes.load(Relaxed);
        let quiet = std::mem::replace(&mut passes, latest) == latest;
        let wanted = quiet || shared.awaited.load(Relaxed);
        if wanted || is_notified || mode != Background::Nap {
            let mut engine = shared.lock_quietly();
            if engine.state.stopping {
                return;
            }
            let mut task = None;
            mode = if wanted && shared.waiters.load(Relaxed) == 0 {
                if needs_service {
                    engine.service(now);
                }
                let worked = engine.look_at_fences() | engine.progress(now);
                task = engine.res.signals.tasks.pop_front();
                if worked || needs_service || task.is_some() {
                    last_work = now;
                }
                match (now - last_work > STAY_AWAKE).then(|| engine.arm(now)) {
                    Some(until) if until.is_none_or(|until| until > now) => {
                        Background::Watch(until)
                    }
                    _ => Background::Busy,
                }
            } else if quiet && !engine.state.sleepers.is_empty() {
                Background::Parked
            } else {
                Background::Nap
            };
            engine.state.background = mode;
            let dials = engine.res.links.take_dials();
            drop(engine);
            dials.into_iter().for_each(|dial| setups.dial(dial));
            if let Some(task) = task {
                drop(shared.run_task(task));
                last_work = Instant::now();
            }
        }

        let until = match mode {
            Background::Busy => Some(now),
            Background::Nap => Some(now + NAP),
            Background::Watch(until) => until,
            Background::Parked => None,
        };
        let watched =
            matches!(mode, Background::Watch(_) | Background::Busy).then_some(&shared.watch);
        let [has_wakeup, connection_ready] = setups.sleep(
            [
                Some(wakeup::readable(&shared.background_wakeup)),
                watched.map(wakeup::readable),
            ],
            until,
        );
        is_notified = has_wakeup;
        if is_notified {
            shared.background_wakeup.reset();
        }
        needs_service = connection_ready
            || matches!(mode, Background::Watch(Some(until)) if Instant::now() >= until);
        if mode == Background::Busy {
            std::thread::yield_now();
        }
    }
}
