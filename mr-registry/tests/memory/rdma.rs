//! Registration, on a device.

use std::io::Write;
use std::sync::{Barrier, mpsc};
use std::thread;

use mr_registry::{Access, Error, Region, Registry};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use verbs_core::CompletionStatus;

use crate::loopback::Loopback;
use crate::support::*;

/// Runs these on the simulated NIC too. The others need pages that are really pinned.
macro_rules! simulated_too {
    ($($name:ident),* $(,)?) => {
        mod simulated {$(
            #[test]
            fn $name() {
                crate::simulation::strictly(super::$name);
            }
        )*}
    };
}

simulated_too!(
    pool_buffers_are_read_and_written_through_one_registration,
    the_device_enforces_access_rights,
    a_view_of_a_read_only_file_is_read_in_place,
    a_new_mapping_at_an_old_address_gives_the_new_data,
    a_registry_gives_keys_in_the_callers_domain,
    slabs_that_a_pool_outgrows_are_deregistered,
);

fn limit_locked_memory(bytes: usize) {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    let mut limit = getrlimit(Resource::Memlock);
    limit.current = Some(bytes as u64);
    setrlimit(Resource::Memlock, limit).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn pool_buffers_are_read_and_written_through_one_registration() {
    let (device, pool) = (Loopback::open(), lone_pool().build());
    let [mut source, read, written] = [(); 3].map(|()| pool.alloc(70_001).unwrap());
    fill(&mut source, 1);
    assert!(!source.region().is_registered(&device.pd));
    device.read(&read, &source).unwrap();
    device.write(&source, &written).unwrap();
    assert!(holds(&read, 1) && holds(&written, 1));
    assert_eq!(pool.registry().stats().registered_bytes, 2 * MIB);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_device_enforces_access_rights() {
    let (device, registry) = (Loopback::open(), Registry::new());
    let outcome = |allowed: bool| {
        if allowed {
            Ok(())
        } else {
            Err(CompletionStatus::RemoteAccess)
        }
    };
    for (target, readable, writable) in [
        (
            registry.adopt_with(pattern(1, 100), Access::Local),
            false,
            false,
        ),
        (registry.adopt(pattern(1, 100)), true, false),
        (registry.adopt_read_only(pattern(1, 100)), true, false),
        (
            registry.adopt_with(pattern(1, 100), Access::RemoteReadWrite),
            true,
            true,
        ),
    ] {
        let mut local = registry.adopt_with(pattern(0, 100), Access::Local);
        assert_eq!(device.read(&local, &target), outcome(readable));
        assert_eq!(holds(&local, 1), readable);
        fill(&mut local, 2);
        assert_eq!(device.write(&local, &target), outcome(writable));
        assert!(holds(&target, if writable { 2 } else { 1 }));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_view_of_a_read_only_file_is_read_in_place() {
    let (device, pool) = (Loopback::open(), lone_pool().build());
    let contents = pattern(3, 50_000);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&contents).unwrap();
    // SAFETY: the file has no name, and is not written again.
    let view = unsafe { pool.registry().map_file(&file) }
        .unwrap()
        .view(4099..24_099)
        .unwrap();
    let copy = pool.alloc(20_000).unwrap();
    device.read(&copy, &view).unwrap();
    assert_eq!(copy.as_slice().unwrap(), &contents[4099..24_099]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_new_mapping_at_an_old_address_gives_the_new_data() {
    let (device, pool) = (Loopback::open(), lone_pool().build());
    let (registry, copy) = (pool.registry(), pool.alloc(64 * KIB).unwrap());
    let memory = Region::private(64 * KIB, Access::Local).unwrap();
    let (ptr, len) = (memory.as_ptr(), memory.len());
    for byte in [0x11, 0x22] {
        // SAFETY: the memory is this test's own, and is evicted before its pages are replaced.
        unsafe {
            rustix::mm::madvise(ptr.cast(), len, rustix::mm::Advice::LinuxDontNeed).unwrap();
            ptr.write_bytes(byte, len);
            registry.on_alloc(ptr, len, Access::RemoteRead).unwrap();
        }
        let in_flight = registry.find(ptr, len).unwrap();
        in_flight.keys(&device.pd).unwrap();
        registry.on_free(ptr).unwrap();
        device.read(&copy, in_flight).unwrap();
        assert!(
            copy.as_slice()
                .unwrap()
                .iter()
                .all(|&copied| copied == byte)
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn racing_threads_register_once_per_domain() {
    in_own_process(|| {
        let first = Loopback::open().pd;
        let domains = [first.context().create_protection_domain().unwrap(), first];
        let region = Region::private(MIB, Access::RemoteRead).unwrap();
        let (start, before) = (Barrier::new(6), pinned_bytes());
        let keys = thread::scope(|scope| {
            let racers = [0, 1, 0, 1, 0, 1].map(|domain| {
                let (region, start, pd) = (&region, &start, &domains[domain]);
                scope.spawn(move || {
                    start.wait();
                    region.keys(pd).unwrap().lkey()
                })
            });
            racers.map(|racer| racer.join().unwrap())
        });
        assert_ne!(keys[0], keys[1]);
        assert_eq!(keys[..4], keys[2..]);
        assert_eq!(pinned_bytes(), before + 2 * MIB);
        drop(region);
        assert_eq!(pinned_bytes(), before);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_is_deregistered_before_it_is_released() {
    in_own_process(|| {
        let registry = Registry::with_domain(&Loopback::open().pd);
        let memory = Region::private(MIB, Access::Local).unwrap();
        let before = pinned_bytes();
        // SAFETY: the memory outlives the chunk.
        let chunk = unsafe { registry.on_alloc(memory.as_ptr(), MIB, Access::RemoteRead) }.unwrap();
        let (report, pinned_at_release) = mpsc::channel();
        registry
            .on_free_then(memory.as_ptr(), move || {
                report.send(pinned_bytes()).unwrap()
            })
            .unwrap();
        assert_eq!(pinned_bytes(), before + MIB);
        drop(chunk);
        assert_eq!(pinned_at_release.try_recv(), Ok(before));

        let guard = registry.adopt(pattern(1, MIB));
        registry.keys(guard.as_ptr(), MIB).unwrap();
        assert!(pinned_bytes() > before);
        let _values = guard.into_owner::<Vec<u8>>().unwrap();
        assert_eq!(pinned_bytes(), before);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_that_cannot_be_deregistered_is_leaked() {
    in_own_process(|| {
        let registry = Registry::with_domain(&Loopback::open().pd);
        let mut guard = Some(registry.adopt(pattern(1, 100)));
        registry
            .keys(guard.as_ref().unwrap().as_ptr(), 100)
            .unwrap();
        // A forked child may not end its parent's registrations.
        assert!(holds_after_fork(|| {
            guard
                .take()
                .unwrap()
                .into_owner::<Vec<u8>>()
                .is_err_and(|leaked| holds(&leaked, 1))
        }));
        assert!(guard.unwrap().into_owner::<Vec<u8>>().is_ok());
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_locked_memory_limit_is_an_error_that_leaves_no_entry_and_can_be_retried() {
    in_own_process(|| {
        let pd = Loopback::open().pd;
        let registry = Registry::with_domain(&pd);
        let region = Region::private(MIB, Access::RemoteRead).unwrap();
        limit_locked_memory(64 * KIB);
        let error = registry.insert_named("w", region.clone()).unwrap_err();
        assert!(
            matches!(
                error,
                Error::Register(verbs_core::Error::LockedMemoryLimit { .. })
            ),
            "{error}"
        );
        assert!(registry.replace_named("w", region.clone()).is_err());
        // SAFETY: the memory outlives the registry's use of it.
        assert!(unsafe { registry.on_alloc(region.as_ptr(), MIB, Access::Local) }.is_err());
        assert_eq!((registry.stats().names, registry.stats().regions), (0, 0));

        limit_locked_memory(8 * MIB);
        registry.insert_named("w", region.clone()).unwrap();
        assert!(region.is_registered(&pd));
        lone_pool()
            .build()
            .alloc(MIB)
            .unwrap()
            .region()
            .keys(&pd)
            .unwrap();
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_registry_gives_keys_in_the_callers_domain() {
    let pd = Loopback::open().pd;
    let registry = Registry::with_domain(&pd);
    let buffer = registry.adopt(pattern(1, 100));
    let keys = registry.keys(buffer.as_ptr().wrapping_add(10), 90).unwrap();
    assert_eq!(keys, buffer.region().keys(&pd).unwrap());
    assert!(matches!(
        registry.keys(buffer.as_ptr(), 101),
        Err(Error::UnknownRange { len: 101, .. })
    ));
    assert_eq!(
        registry
            .adopt(Vec::<u8>::new())
            .region()
            .keys(&pd)
            .unwrap()
            .lkey(),
        0
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn slabs_that_a_pool_outgrows_are_deregistered() {
    let (device, pool) = (Loopback::open(), lone_pool().build());
    for len in (2..=20).step_by(2).map(|size| size * MIB) {
        let buffer = pool.alloc(len).unwrap();
        buffer.region().keys(&device.pd).unwrap();
        assert!(pool.registry().stats().registered_bytes <= 3 * len);
    }
}
