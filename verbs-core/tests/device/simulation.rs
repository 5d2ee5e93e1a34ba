//! Runs a test on the simulated NIC. The tests of the crates above share this file.

use std::process::Command;
use std::{env, thread};

use verbs_core::simulated::{DeviceOptions, Fabric, Pace};

const MARK: &str = "TENSORVERBS_TEST_IS_SIMULATED";

pub fn is_on() -> bool {
    env::var_os(MARK).is_some()
}

/// Runs `body` in a process of its own, as a fabric hides real devices from a whole process.
pub fn on_a_fabric(body: impl FnOnce(&Fabric)) {
    if is_on() {
        // The timing of threads keeps a run from repeating, so each may as well be new.
        let seed = std::process::id().into();
        return body(&Fabric::install(Pace::Automatic, seed).unwrap());
    }
    let output = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact"])
        .env(MARK, "1")
        .env("TENSORVERBS_TEST_HOST", "127.0.0.1")
        .output()
        .unwrap();
    let [report, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(
        output.status.success() && report.contains("ok. 1 passed"),
        "{}{report}{errors}",
        output.status
    );
}

/// Gives the process two devices on separate networks, as a Soft-RoCE guest has.
pub fn on_two_devices(body: impl FnOnce(&Fabric)) {
    on_a_fabric(|fabric| {
        for network in 0..2 {
            let options = DeviceOptions::default().network(network);
            (fabric.add_device(&format!("sim{network}"), options)).unwrap();
        }
        body(fabric);
    });
}

/// The same, for code that must use the devices and must not misuse them.
#[allow(dead_code, reason = "the tests of verbs-core misuse them on purpose")]
pub fn strictly(body: impl FnOnce()) {
    on_two_devices(|fabric| {
        body();
        assert_ne!(fabric.counts().registrations, 0);
        assert_eq!(fabric.violations(), []);
    });
}
