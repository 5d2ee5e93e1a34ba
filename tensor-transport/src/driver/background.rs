//! The background thread: it sets connections up, and drives the engine while nobody else does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::setups::Setups;
use super::{Rest, Shared, bell};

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
    let (mut rest, mut passes) = (Rest::Busy, 0);
    let (mut rung, mut needs_service) = (false, false);
    let mut last_work = Instant::now();
    loop {
        crate::tensor::free_unused();
        let now = Instant::now();
        let latest = shared.passes.load(Relaxed);
        let quiet = std::mem::replace(&mut passes, latest) == latest;
        let wanted = quiet || shared.awaited.load(Relaxed);
        if wanted || rung || rest != Rest::Nap {
            let mut engine = shared.lock_quietly();
            if engine.state.stopping {
                return;
            }
            let mut task = None;
            rest = if wanted && shared.waiters.load(Relaxed) == 0 {
                if needs_service {
                    engine.service(now);
                }
                let worked = engine.look_at_fences() | engine.progress(now);
                task = engine.signals.tasks.pop_front();
                if worked || needs_service || task.is_some() {
                    last_work = now;
                }
                match (now - last_work > STAY_AWAKE).then(|| engine.arm(now)) {
                    Some(until) if until.is_none_or(|until| until > now) => Rest::Watch(until),
                    _ => Rest::Busy,
                }
            } else if quiet && !engine.state.sleepers.is_empty() {
                Rest::Parked
            } else {
                Rest::Nap
            };
            engine.state.background = rest;
            let dials = std::mem::take(&mut engine.signals.dials);
            drop(engine);
            dials.into_iter().for_each(|dial| setups.dial(dial));
            if let Some(task) = task {
                drop(shared.run_task(task));
                last_work = Instant::now();
            }
        }

        let until = match rest {
            Rest::Busy => Some(now),
            Rest::Nap => Some(now + NAP),
            Rest::Watch(until) => until,
            Rest::Parked => None,
        };
        let watched = matches!(rest, Rest::Watch(_) | Rest::Busy).then_some(&shared.watch);
        let [bell_rang, connection_ready] = setups.sleep(
            [
                Some(bell::readable(&shared.background_bell)),
                watched.map(bell::readable),
            ],
            until,
        );
        rung = bell_rang;
        if rung {
            shared.background_bell.silence();
        }
        needs_service =
            connection_ready || matches!(rest, Rest::Watch(Some(until)) if Instant::now() >= until);
        if rest == Rest::Busy {
            std::thread::yield_now();
        }
    }
}
