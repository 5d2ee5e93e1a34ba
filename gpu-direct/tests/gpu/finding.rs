//! Finding a GPU, and failing to.

use std::os::unix::fs::symlink;
use std::{fs, thread};

use gpu_direct::{Error, Gpu};
use mr_registry::DeviceId;
use mr_registry::device::Device;

use crate::support::*;

#[test]
fn having_no_gpu_is_an_error_with_a_remedy() {
    alone(&[("CUDA_VISIBLE_DEVICES", "")], || {
        for error in [Gpu::count().unwrap_err(), Gpu::new(0).unwrap_err()] {
            let remedy = match error {
                Error::NoDriver | Error::OldDriver { .. } => "install NVIDIA's driver",
                Error::NoDevice => "CUDA_VISIBLE_DEVICES",
                // The library is installed, and its kernel module is not.
                Error::Driver { call: "cuInit", .. } => "CUDA_ERROR",
                _ => panic!("{error}"),
            };
            assert!(error.to_string().contains(remedy), "{error}");
        }
    });
}

#[test]
fn a_library_that_is_not_the_driver_is_an_error() {
    if is_child() {
        return assert!(matches!(Gpu::new(0), Err(Error::MissingSymbol(_))));
    }
    let (folder, maps) = (
        tempfile::tempdir().unwrap(),
        fs::read_to_string("/proc/self/maps").unwrap(),
    );
    let libc = maps
        .split_whitespace()
        .find(|word| word.contains("/libc.so") || word.contains("/libc-"));
    symlink(libc.unwrap(), folder.path().join("libcuda.so")).unwrap();
    run_child(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())]);
}

#[test]
fn a_local_rank_must_be_a_number_or_empty() {
    alone(
        &[("LOCAL_RANK", " "), ("OMPI_COMM_WORLD_LOCAL_RANK", "first")],
        || {
            let error = Gpu::for_local_rank().unwrap_err();
            assert!(
                matches!(
                    error,
                    Error::LocalRank {
                        variable: "OMPI_COMM_WORLD_LOCAL_RANK",
                        ..
                    }
                ),
                "{error}"
            );
        },
    );
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_gpu_is_found_by_number_and_by_uuid() {
    let (gpu, count) = (gpu(), Gpu::count().unwrap());
    let again = Gpu::with_id(gpu.id()).unwrap();
    assert!(again == gpu && std::ptr::eq(again.pool(), gpu.pool()));
    assert!(!gpu.name().is_empty() && Gpu::is_active(0).unwrap());
    let address = gpu.pci_address();
    assert!(
        address.split(':').count() == 3 && address == address.to_lowercase(),
        "{address}"
    );
    assert!(matches!(Gpu::new(count), Err(Error::UnknownOrdinal { .. })));
    assert!(matches!(
        Gpu::with_id(DeviceId::from_bytes([0; 16])),
        Err(Error::UnknownId(_))
    ));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn any_thread_can_call_and_keeps_its_context() {
    let gpu = gpu();
    let work = |seed| {
        let before = current_context();
        let bytes = pattern(5000, seed);
        assert_eq!(contents(&gpu, &on_device(&gpu, &bytes)), bytes);
        drop(gpu.stream().unwrap().fence().unwrap());
        gpu.flush().unwrap();
        assert_eq!(current_context(), before);
    };
    thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || {
                assert!(current_context().is_null());
                work(seed);
                in_context(0, || work(seed + 3));
            });
        }
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_forked_child_is_refused_and_the_parent_goes_on() {
    alone(&[], || {
        let gpu = gpu();
        let (buffer, stream) = (on_device(&gpu, b"kept"), gpu.stream().unwrap());
        // SAFETY: no other thread of this process holds a lock, and the child leaves by `_exit`.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let is_refused = matches!(Gpu::new(0), Err(Error::Forked))
                    && matches!(stream.synchronize(), Err(Error::Forked))
                    && gpu.download(&buffer, &mut [0; 4]).is_err()
                    && gpu.pool().alloc(1).is_err();
                drop((buffer, stream));
                libc::_exit(i32::from(!is_refused));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
        }
        assert_eq!(contents(&gpu, &buffer), b"kept");
    });
}
