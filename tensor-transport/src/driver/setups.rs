//! Connections in the making. They advance with the engine unlocked, so none holds up traffic.

use std::task::Poll;
use std::time::{Duration, Instant};

use cm_endpoint::{Connection, Error as Cause, Setup};
use rustix::event::PollFd;
use smallvec::SmallVec;

use super::{Shared, bell};
use crate::engine::{Dial, earliest};

/// Callers that have yet to prove the key. One more pushes the oldest out.
const MAX_STRANGERS: usize = 256;
/// Few enough that a member gets through its handshake while a crowd is calling.
const ACCEPTS_PER_PASS: usize = 16;
/// The pause after `accept` fails, as it does for as long as descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Pending {
    setup: Setup,
    /// `None` for a caller.
    dial: Option<Dial>,
}

pub(super) struct Setups<'a> {
    shared: &'a Shared,
    /// Oldest first.
    pending: Vec<Pending>,
    paused_until: Option<Instant>,
}

impl<'a> Setups<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            pending: Vec::new(),
            paused_until: None,
        }
    }

    pub fn dial(&mut self, dial: Dial) {
        match self.shared.endpoint.dial_once(dial.address, dial.expected) {
            Ok(setup) => self.add(Pending {
                setup,
                dial: Some(dial),
            }),
            Err(cause) => self.finish(Some(dial), Err(cause)),
        }
    }

    /// Sleeps on the set-ups, the listener and `others`, attends to the first two, and says which
    /// of the others are ready.
    pub fn sleep(&mut self, others: [Option<PollFd<'_>>; 2], until: Option<Instant>) -> [bool; 2] {
        self.paused_until.take_if(|until| Instant::now() >= *until);
        let listener = self
            .shared
            .listener()
            .filter(|_| self.paused_until.is_none());
        let [first, second] = others;
        let optional = [first, second, listener.map(bell::readable)];
        let present = optional.each_ref().map(Option::is_some);
        let setups = self
            .pending
            .iter()
            .map(|pending| bell::readable(&pending.setup));
        let mut fds: SmallVec<[PollFd<'_>; 8]> =
            optional.into_iter().flatten().chain(setups).collect();
        bell::sleep(&mut fds, earliest([until, self.paused_until]));

        let ready: SmallVec<[bool; 8]> = fds.into_iter().map(|fd| bell::is_ready(&fd)).collect();
        let mut ready = ready.into_iter();
        let [first, second, called] = present.map(|present| present && ready.next() == Some(true));
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain_mut(|pending| ready.next() != Some(true) || self.advance(pending));
        self.pending = pending;
        if called {
            self.accept();
        }
        [first, second]
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_PER_PASS {
            match self
                .shared
                .listener()
                .map_or(Ok(None), |listener| listener.try_accept())
            {
                Ok(Some(setup)) => self.add(Pending { setup, dial: None }),
                Ok(None) => break,
                Err(cause) => {
                    tracing::warn!(%cause, "not accepting connections for a moment");
                    self.paused_until = Some(Instant::now() + ACCEPT_PAUSE);
                    break;
                }
            }
        }
        let is_stranger =
            |pending: &Pending| pending.dial.is_none() && !pending.setup.is_authenticated();
        let mut surplus = self
            .pending
            .iter()
            .filter(|pending| is_stranger(pending))
            .count()
            .saturating_sub(MAX_STRANGERS);
        self.pending.retain(|pending| {
            let pushed_out = surplus > 0 && is_stranger(pending);
            surplus -= usize::from(pushed_out);
            !pushed_out
        });
    }

    fn add(&mut self, mut pending: Pending) {
        if self.advance(&mut pending) {
            self.pending.push(pending);
        }
    }

    /// Says whether the set-up goes on.
    fn advance(&self, pending: &mut Pending) -> bool {
        let Poll::Ready(result) = pending.setup.progress() else {
            return true;
        };
        if let (None, Err(cause)) = (pending.dial, &result) {
            tracing::debug!(caller = ?pending.setup.remote_address(), %cause, "refused a caller");
        }
        self.finish(pending.dial, result);
        false
    }

    fn finish(&self, dial: Option<Dial>, result: Result<Connection, Cause>) {
        let lock = || {
            let mut engine = self.shared.lock_quietly();
            engine.stirred = true;
            engine
        };
        match (dial, result) {
            (Some(dial), result) => lock().dialled(dial, result, Instant::now()),
            (None, Ok(connection)) => lock().accepted(connection, Instant::now()),
            // These say what to mend. Others come of port scans and of dials that crossed.
            (None, Err(cause @ (Cause::NotAMember | Cause::Version { .. } | Cause::NoLink(_)))) => {
                *self.shared.last_refusal.lock() = Some(cause.into());
            }
            (None, Err(_)) => {}
        }
    }
}
