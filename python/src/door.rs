//! An elastic group's thread for newcomers, which may call a Python store at any time.
//!
//! Dropping the group waits for that thread, and the interpreter's end would kill it. So the store
//! is shut first, without the GIL.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, mem, process, thread};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorverbs::Group;

use crate::exit::{self, Linger};

/// A store whose server has gone may take minutes to fail.
const PATIENCE: Duration = Duration::from_secs(1);

/// The way to a Python store.
#[derive(Default)]
pub struct Gate {
    is_shut: AtomicBool,
    in_use: Mutex<()>,
}

impl Gate {
    pub fn pass<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _in_use = self.in_use.lock();
        match self.is_shut.load(SeqCst) {
            true => Err(io::Error::other("this process is leaving the job")),
            false => call(),
        }
    }
}

/// Whatever has a handle to an elastic group also has its `Door`.
pub struct Door {
    gate: Arc<Gate>,
    group: Mutex<Option<Group>>,
    process: u32,
}

impl Door {
    pub fn new(py: Python<'_>, group: &Group, gate: Arc<Gate>) -> Arc<Self> {
        let (group, process) = (Mutex::new(Some(group.clone())), process::id());
        let door = Self {
            gate,
            group,
            process,
        };
        exit::watched(py, door)
    }

    /// Afterwards, any handle may be dropped with the GIL.
    fn shut(&self) {
        self.gate.is_shut.store(true, SeqCst);
        let Some(group) = self.group.lock().take() else {
            return;
        };
        if self.process == process::id() && self.gate.in_use.try_lock_for(PATIENCE).is_none() {
            let (gate, group) = (self.gate.clone(), mem::ManuallyDrop::new(group));
            // Without a thread, the group stays for good.
            drop(thread::Builder::new().spawn(move || {
                drop(gate.in_use.lock());
                drop(mem::ManuallyDrop::into_inner(group));
            }));
        }
    }
}

impl Linger for Door {
    fn linger(&self) {
        self.shut();
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        // If the interpreter is ending, the exit has shut it.
        Python::try_attach(|py| py.detach(|| self.shut()));
    }
}
