//! Copies, and the host memory that they need.

use cudarc::driver::sys;
use gpu_direct::Error;
use mr_registry::device::{CopyKind, Device};
use mr_registry::{Access, Pool, Region};

use crate::support::*;

#[test]
#[ignore = "needs a CUDA driver"]
fn pageable_memory_of_any_length_makes_the_round_trip() {
    let gpu = gpu();
    for len in [0, 1, 4097, 512 << 10, (512 << 10) + 1, (5 << 19) + 3] {
        let bytes = pattern(len, 1);
        let buffer = on_device(&gpu, &bytes);
        assert!(contents(&gpu, &buffer) == bytes, "{len} bytes");
        // SAFETY: nothing writes the buffer.
        let checksum = unsafe { gpu.checksum(buffer.as_ptr(), len) }.unwrap();
        assert_eq!(checksum, crc32fast::hash(&bytes));
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_wrong_buffer_is_refused() {
    let gpu = gpu();
    let (mut device, mut host) = (on_device(&gpu, b"four"), Pool::new().alloc(4).unwrap());
    assert!(matches!(
        gpu.upload(b"three", &mut device),
        Err(Error::Length { from: 5, to: 4, .. })
    ));
    assert!(matches!(
        gpu.download(&device, &mut [0; 3]),
        Err(Error::Length { .. })
    ));
    assert!(matches!(
        gpu.upload(b"four", &mut host),
        Err(Error::Elsewhere { .. })
    ));
    assert!(matches!(
        gpu.download(&host, &mut [0; 4]),
        Err(Error::Elsewhere { .. })
    ));
    assert!(matches!(
        gpu.upload(b"four", &mut device.into_read_only()),
        Err(Error::ReadOnly)
    ));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn tickets_follow_copies_each_way() {
    const PART: usize = 1000;
    let (gpu, bytes) = (gpu(), pattern(20 * PART, 2));
    let [mut source, mut target] = [(); 2].map(|()| gpu.staging(bytes.len()).unwrap());
    let [mut first, mut second] = [(); 2].map(|()| gpu.pool().alloc(bytes.len()).unwrap());
    assert!(source.region().shared_file().is_some());
    source.as_mut_slice().unwrap().copy_from_slice(&bytes);
    let stops = [&mut source, &mut first, &mut second, &mut target].map(|it| it.as_mut_ptr());
    for (kind, ends) in [
        CopyKind::HostToDevice,
        CopyKind::DeviceToDevice,
        CopyKind::DeviceToHost,
    ]
    .into_iter()
    .zip(stops.windows(2))
    {
        let start = |at| {
            // SAFETY: the parts are within the buffers, which outlive the copies.
            unsafe {
                gpu.start_copies(
                    kind,
                    &[range(
                        ends[0].wrapping_add(at),
                        ends[1].wrapping_add(at),
                        PART,
                    )],
                )
            }
            .unwrap()
        };
        let tickets = Vec::from_iter((0..bytes.len()).step_by(PART).map(start));
        assert!(tickets.is_sorted_by(|a, b| a.number < b.number));
        gpu.wait(tickets[9]).unwrap();
        assert!(tickets[..10].iter().all(|&copy| gpu.is_done(copy).unwrap()));
        while !gpu.is_done(tickets[19]).unwrap() {}
    }
    assert!(target.as_slice().unwrap() == bytes);
}

fn is_pinned(start: *mut u8) -> bool {
    let (mut kind, mut asked) = (
        0u32,
        sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    );
    let mut answer = (&raw mut kind).cast();
    // SAFETY: the attribute is an unsigned integer.
    let ask =
        || unsafe { sys::cuPointerGetAttributes(1, &mut asked, &mut answer, start.addr() as u64) };
    in_context(0, ask).result().unwrap();
    kind == 1
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_range_stays_pinned_until_its_last_guard_drops() {
    const LEN: usize = 1 << 18;
    let (gpu, region) = (gpu(), Region::shared(2 * LEN, Access::Local).unwrap());
    let (start, device) = (region.as_ptr(), on_device(&gpu, b"pinned"));
    // SAFETY: the ranges are within the region, which outlives the guards and the copy.
    unsafe {
        let (whole, part) = (
            gpu.pin(start, LEN).unwrap(),
            gpu.pin(start.add(100), 6).unwrap(),
        );
        let overlap = gpu.pin(start.add(LEN / 2), LEN).err().unwrap();
        assert!(overlap.to_string().contains("pinned already"), "{overlap}");
        drop(whole);
        gpu.wait(
            gpu.start_copies(
                CopyKind::DeviceToHost,
                &[range(device.as_ptr(), start.add(100), 6)],
            )
            .unwrap(),
        )
        .unwrap();
        assert_eq!(start.add(100).cast::<[u8; 6]>().read(), *b"pinned");
        assert!(is_pinned(start));
        drop(part);
    }
    assert!(!is_pinned(start));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_range_that_another_library_pinned_is_left_to_it() {
    let (gpu, region) = (gpu(), Region::private(1 << 16, Access::Local).unwrap());
    let start = region.as_ptr();
    // SAFETY: the region outlives both pins.
    in_context(0, || unsafe {
        sys::cuMemHostRegister_v2(start.cast(), region.len(), 1)
            .result()
            .unwrap();
        drop(gpu.pin(start, region.len()).unwrap());
        sys::cuMemHostUnregister(start.cast()).result().unwrap();
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_staging_slab_is_unpinned_when_it_is_released() {
    alone(&[], || {
        let gpu = gpu();
        let start = gpu.staging(1).unwrap().as_mut_ptr();
        assert!(is_pinned(start));
        assert!(gpu.staging_pool().trim() > 0);
        assert!(!is_pinned(start));
    });
}
