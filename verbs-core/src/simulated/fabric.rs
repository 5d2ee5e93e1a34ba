//! The network that joins simulated devices, and the passing of its time.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::runner::Runner;
use super::{Counts, DeviceOptions, SimulatedDevice, Violation, listing};
use crate::{Error, Result};

/// What carries out posted work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pace {
    /// Only [`Fabric::step`] moves bytes, and only [`Fabric::advance`] moves time. The fabric has
    /// no thread, reads no clock and never blocks, so the same seed and calls give the same run.
    Manual,
    /// The same, but each post and poll also takes a few steps, as a real NIC goes on working
    /// between one call and the next.
    Interleaved,
    /// Work moves by itself, in small pieces and in every order that verbs allows, on the real
    /// clock. The seed makes the choices, but the timing of threads keeps a run from repeating.
    Automatic,
    /// A request that can be carried out is, whole, before its post returns. For counting and
    /// timing the host's own work.
    Instant,
}

impl Pace {
    /// Whether the fabric has a thread, and reads the real clock.
    pub(super) fn runs_by_itself(self) -> bool {
        matches!(self, Self::Automatic | Self::Instant)
    }
}

/// A set of simulated devices that can reach each other. Clones share it.
///
/// Its devices are listed by [`devices`](crate::devices) until it and all their handles are dropped.
#[derive(Clone)]
pub struct Fabric(Arc<Listed>);

struct Listed(Arc<Runner>);

impl Drop for Listed {
    fn drop(&mut self) {
        listing::remove(&self.0, None);
    }
}

impl Fabric {
    /// Makes a fabric with no devices. From the first call until the process ends, only simulated
    /// devices are listed and rdma_cm is unavailable.
    ///
    /// Fabrics share nothing but the list of names, so tests that run at once can each have one.
    ///
    /// # Errors
    /// [`Error::Call`] if the fabric's thread cannot be started.
    pub fn install(pace: Pace, seed: u64) -> Result<Self> {
        let runner = Runner::start(pace, seed).map_err(|e| Error::call("pthread_create", e))?;
        listing::install();
        Ok(Self(Arc::new(Listed(Arc::new(runner)))))
    }

    /// Adds a device with one port, which is up. No listed device may have the same name.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the name is taken or unusable, or an option is out of range.
    pub fn add_device(&self, name: &str, options: DeviceOptions) -> Result<SimulatedDevice> {
        options.check()?;
        let key = listing::add(name, self.runner(), options)?;
        Ok(SimulatedDevice::new(self.clone(), key, name))
    }

    /// Whether [`step`](Self::step) would do anything.
    pub fn has_work(&self) -> bool {
        self.runner().lock().has_work()
    }

    /// Does one small thing that the seed picks, such as placing part of a message or adding a
    /// completion. Returns `false` if there is nothing to do until a post or a timer.
    pub fn step(&self) -> bool {
        self.runner().by_hand(|model| model.step())
    }

    /// Moves the time of the retry timers on. Those that expire leave work for `step`.
    pub fn advance(&self, by: Duration) {
        self.runner().by_hand(|model| model.advance(by));
    }

    /// How long it is until the next timer expires, if one is running.
    pub fn next_timer(&self) -> Option<Duration> {
        self.runner().lock().next_timer()
    }

    /// Cuts or mends the path between two devices, in both directions. Neither is told: queue pairs
    /// still connect, and their work fails only if the cut outlasts its retries.
    ///
    /// # Panics
    /// If a device belongs to another fabric.
    pub fn set_reachable(&self, a: &SimulatedDevice, b: &SimulatedDevice, is_reachable: bool) {
        let is_own = |device: &SimulatedDevice| Arc::ptr_eq(&device.fabric().0, &self.0);
        assert!(is_own(a) && is_own(b), "a device is on another fabric");
        (self.runner().lock()).set_reachable(a.key(), b.key(), is_reachable);
    }

    /// The sum of its devices' counts.
    pub fn counts(&self) -> Counts {
        let model = self.runner().lock();
        model.devices.iter().map(|device| device.counts).sum()
    }

    /// Each kind of misuse that each device has seen, in the order of their first happening.
    pub fn violations(&self) -> Vec<Violation> {
        self.runner().lock().violations()
    }

    pub(super) fn runner(&self) -> &Arc<Runner> {
        &self.0.0
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}
