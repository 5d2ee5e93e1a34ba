//! The user's side: putting the double in the place of libibverbs.

use std::env;
use std::sync::LazyLock;

use libloading::Library;
use parking_lot::{Mutex, MutexGuard};

use crate::Counts;
use crate::entry::DEVICE_NAME;

const FILE: &str = "libverbs_double.so";

static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    let program = env::current_exe().expect("the program has a path");
    // SAFETY: the double has no initialisers.
    let library = unsafe { Library::new(program.with_file_name(FILE)) };
    let library = library.expect("Cargo builds the double beside the tests and benchmarks");
    let devices = verbs_core::devices().expect("the double has a device");
    assert_eq!(devices[0].name(), DEVICE_NAME, "libibverbs came first");
    Mutex::new(library)
});

/// The use of the double. One thread has it at a time, so that the counts are that thread's.
pub struct Double(MutexGuard<'static, Library>);

impl Double {
    /// Waits for the double, and loads it if this is the first use.
    ///
    /// # Panics
    /// If the real library is loaded or linked already.
    pub fn load() -> Self {
        Self(LIBRARY.lock())
    }

    /// What the device has been asked to do so far.
    pub fn counts(&self) -> Counts {
        // SAFETY: that is the function's type, in a library built from this same source.
        let read = unsafe {
            self.0
                .get::<extern "C" fn() -> Counts>("verbs_double_counts")
        };
        read.expect("the double exports its counts")()
    }
}
