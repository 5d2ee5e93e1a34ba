//! Work that outlasts the timeout.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mr_registry::Fence;
use mr_registry::device::{CopyKind, Device};

use crate::support::*;

const TIMEOUT: (&str, &str) = ("TENSORVERBS_TIMEOUT", "0.1");
const ENDLESS_COPIES: (&str, &str) = ("CUDA_DOUBLE_URGENT_DELAY_US", "100000000");

#[track_caller]
fn assert_late<T>(outcome: Result<T, impl ToString>) {
    let error = outcome.err().expect("it is late").to_string();
    assert!(error.contains("TENSORVERBS_TIMEOUT"), "{error}");
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_late_fence_fails_only_its_own_wait() {
    alone(
        &[TIMEOUT, ("CUDA_DOUBLE_STREAM_DELAY_MS", "100000")],
        || {
            let gpu = gpu();
            let (host, mut device) = (gpu.staging(4).unwrap(), gpu.pool().alloc(4).unwrap());
            let stream = gpu.stream().unwrap();
            // SAFETY: the buffers are never freed.
            unsafe { stream.upload(host.as_ptr(), device.as_mut_ptr(), 4) }.unwrap();
            std::mem::forget((host, device));
            assert_late(stream.fence().unwrap().wait());
            assert_eq!(contents(&gpu, &on_device(&gpu, b"soon")), b"soon");
        },
    );
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_late_download_keeps_both_ends_and_never_writes_the_callers_slice() {
    alone(&[TIMEOUT, ENDLESS_COPIES], || {
        let (gpu, owner) = (gpu(), Arc::new(Foreign::new(4)));
        let (device, mut pinned) = (gpu.pool().alloc(4).unwrap(), gpu.staging(4).unwrap());
        // SAFETY: the range is the owner's memory, which nothing else uses.
        let adopted = unsafe { gpu.adopt(owner.at(0), 4, Arc::clone(&owner)) }.unwrap();
        assert_late(gpu.download(&device, pinned.as_mut_slice().unwrap()));
        assert_late(pinned.as_slice());
        assert_late(gpu.pool().alloc_zeroed(4));
        drop((device, pinned, adopted));
        // One pinned buffer is the caller's, and the copy goes to the other.
        assert_eq!(gpu.staging_pool().stats().buffers, 2);
        assert_eq!((gpu.pool().trim(), Arc::strong_count(&owner)), (0, 2));
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_copy_that_is_only_polled_is_late_too() {
    alone(&[TIMEOUT, ENDLESS_COPIES], || {
        let gpu = gpu();
        let (host, mut device) = (gpu.staging(4).unwrap(), gpu.pool().alloc(4).unwrap());
        // SAFETY: both buffers outlive the calls, and their pools keep them afterwards.
        let copy = unsafe {
            gpu.start_copies(
                CopyKind::HostToDevice,
                &[range(host.as_ptr(), device.as_mut_ptr(), 4)],
            )
        };
        let copy = copy.unwrap();
        let mut answers = std::iter::repeat_with(|| gpu.is_done(copy));
        assert_late(answers.find(|it| !matches!(it, Ok(false))).unwrap());
        assert_late(gpu.wait(copy));
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn when_late_work_ends_its_memory_is_freed_and_the_gpu_works_again() {
    alone(&[TIMEOUT, ("CUDA_DOUBLE_STREAM_DELAY_MS", "3000")], || {
        let gpu = gpu();
        let (host, mut device) = (gpu.staging(4).unwrap(), gpu.pool().alloc(4).unwrap());
        let stream = gpu.stream().unwrap();
        // SAFETY: the pools keep the buffers until the late copy is over.
        unsafe { stream.upload(host.as_ptr(), device.as_mut_ptr(), 4) }.unwrap();
        assert_late(stream.synchronize());
        drop((host, device, stream));
        assert_eq!(gpu.pool().stats().buffers, 1);

        let deadline = Instant::now() + Duration::from_secs(60);
        while gpu.pool().alloc_zeroed(4).is_err() || gpu.pool().stats().buffers > 0 {
            assert!(Instant::now() < deadline);
            thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(contents(&gpu, &on_device(&gpu, b"again")), b"again");
    });
}
