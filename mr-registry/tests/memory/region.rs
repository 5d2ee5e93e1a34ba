use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{ptr, slice};

use mr_registry::{Access, Error, Location, Region};
use rustix::io::{Errno, FdFlags, fcntl_getfd};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::support::*;

#[test]
fn new_regions_are_zeroed_aligned_and_distinct() {
    let mut ids = vec![0];
    for make in [Region::private, Region::shared] {
        for len in [0, 1, 4097, 3 * MIB] {
            let region = make(len, Access::RemoteRead).unwrap();
            assert_eq!(region.len(), len);
            assert_eq!(
                (region.access(), region.location()),
                (Access::RemoteRead, Location::Host)
            );
            assert!(
                region
                    .as_ptr()
                    .addr()
                    .is_multiple_of(rustix::param::page_size())
            );
            // SAFETY: nothing else uses the region.
            let bytes = unsafe { slice::from_raw_parts(region.as_ptr(), len) };
            assert!(bytes.iter().all(|&byte| byte == 0));
            assert!(!ids.contains(&region.id()));
            ids.push(region.id());
        }
    }
}

#[test]
fn the_shared_file_is_the_memory_and_cannot_be_resized() {
    assert!(
        Region::private(10, Access::Local)
            .unwrap()
            .shared_file()
            .is_none()
    );
    let region = Region::shared(3 * MIB, Access::Local).unwrap();
    let fd = region.shared_file().unwrap();
    assert!(fcntl_getfd(fd).unwrap().contains(FdFlags::CLOEXEC));
    for len in [0, 4 * MIB] {
        assert_eq!(rustix::fs::ftruncate(fd, len as u64), Err(Errno::PERM));
    }
    let file = File::from(fd.try_clone_to_owned().unwrap());
    assert!(
        file.metadata().unwrap().blocks() * 512 >= 3 * MIB as u64,
        "pages are not committed"
    );
    file.write_all_at(&[42], 5000).unwrap();
    // SAFETY: the offset is inside the region.
    assert_eq!(unsafe { region.as_ptr().add(5000).read_volatile() }, 42);
}

#[test]
fn containment_is_exact_and_does_not_overflow() {
    let region = Region::private(100, Access::Local).unwrap();
    let at = |offset| region.as_ptr().wrapping_offset(offset).cast_const();
    assert!(
        region.contains(at(0), 100) && region.contains(at(99), 1) && region.contains(at(100), 0)
    );
    assert!(
        !region.contains(at(-1), 1) && !region.contains(at(1), 100) && !region.contains(at(101), 0)
    );
    assert!(!region.contains(at(1), usize::MAX));
    assert!(!region.contains(ptr::without_provenance(usize::MAX), 2));
}

#[test]
fn absurd_sizes_are_errors() {
    for make in [Region::private, Region::shared] {
        for len in [1 << 46, isize::MAX as usize, usize::MAX] {
            let error = make(len, Access::Local).unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == len));
        }
    }
}

#[test]
fn running_out_of_descriptors_is_an_error() {
    in_own_process(|| {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = Some(0);
        setrlimit(Resource::Nofile, limit).unwrap();
        let error = Region::shared(10, Access::Local).unwrap_err();
        assert!(
            matches!(
                error,
                Error::Map {
                    call: "memfd_create",
                    ..
                }
            ),
            "{error}"
        );
    });
}

#[test]
fn the_last_clone_unmaps() {
    in_own_process(|| {
        let region = Region::shared(MIB, Access::Local).unwrap();
        let is_mapped = || {
            std::fs::read_to_string("/proc/self/maps")
                .unwrap()
                .contains("memfd:")
        };
        let (weak, clone) = (region.downgrade(), region.clone());
        drop(region);
        assert!(weak.is_alive() && is_mapped());
        drop(clone);
        assert!(!weak.is_alive() && !is_mapped());
    });
}

#[test]
fn read_only_memory_is_never_remotely_writable() {
    static BYTES: [u8; 8] = [1; 8];
    // SAFETY: the memory is static, and declared read-only.
    let region =
        unsafe { Region::from_raw(BYTES.as_ptr().cast_mut(), 8, Access::RemoteReadWrite, false) };
    assert_eq!(
        (region.access(), region.is_writable()),
        (Access::RemoteRead, false)
    );
}
