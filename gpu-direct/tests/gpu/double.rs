//! What takes two devices, a slow stream or a call that fails.

use cudarc::driver::sys;
use gpu_direct::{Error, Gpu};
use mr_registry::Fence;
use mr_registry::device::{CopyKind, Device};

use crate::ipc::{from_variable, ipc_handle_of, read, to_hex};
use crate::support::*;

const FAIL: &str = "CUDA_DOUBLE_FAIL";

#[test]
#[ignore = "needs the CUDA double"]
fn an_old_driver_is_named() {
    alone(&[("CUDA_DOUBLE_VERSION", "11040")], || {
        let error = Gpu::new(0).unwrap_err().to_string();
        assert!(
            error.contains("CUDA 11.4") && error.contains("520"),
            "{error}"
        );
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_code_that_no_header_has_is_reported() {
    alone(&[(FAIL, "cuDeviceGetCount")], || {
        let error = Gpu::new(0).unwrap_err().to_string();
        assert_eq!(
            error,
            "cuDeviceGetCount failed with an unknown error (4242)"
        );
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn copies_go_on_while_another_thread_captures_a_graph() {
    alone(&[("CUDA_DOUBLE_CAPTURING", "1")], || {
        let (gpu, bytes) = (gpu(), pattern(1 << 20, 1));
        assert!(contents(&gpu, &on_device(&gpu, &bytes)) == bytes);
        // SAFETY: the null stream is the default one.
        let own_wait = in_context(0, || unsafe {
            sys::cuStreamSynchronize(std::ptr::null_mut())
        });
        assert_eq!(
            own_wait,
            sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the thread has its own mode back"
        );
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_rank_touches_only_its_own_gpu() {
    if !is_child() {
        run_child(&[("LOCAL_RANK", "1"), ("SLURM_LOCALID", "0")]);
        run_child(&[("OMPI_COMM_WORLD_LOCAL_RANK", "1")]);
        return run_child(&[("SLURM_LOCALID", "3")]);
    }
    let gpu = Gpu::with_id(Gpu::for_local_rank().unwrap().id()).unwrap();
    assert_eq!(contents(&gpu, &on_device(&gpu, b"mine")), b"mine");
    assert_eq!(
        [0, 1].map(|ordinal| Gpu::is_active(ordinal).unwrap()),
        [false, true]
    );
}

#[test]
#[ignore = "needs the CUDA double"]
fn two_gpus_share_pinned_memory_and_ipc_handles_and_nothing_else() {
    let (first, second) = (gpu(), Gpu::new(1).unwrap());
    let (mut buffer, mut host) = (on_device(&first, b"across"), first.staging(6).unwrap());
    let opened = second
        .open(&ipc_handle_of(&buffer), buffer.region().len())
        .unwrap();
    let offset = buffer.as_ptr().addr() - buffer.region().as_ptr().addr();
    assert_eq!(
        in_context(0, || read(&second, &*opened, offset, 6)),
        b"across"
    );
    assert!(matches!(
        second.upload(b"across", &mut buffer),
        Err(Error::Elsewhere { .. })
    ));

    let (theirs, stream) = (on_device(&second, b"second"), first.stream().unwrap());
    // SAFETY: the buffers and the stream outlive the calls.
    unsafe {
        second
            .wait(
                second
                    .start_copies(
                        CopyKind::DeviceToHost,
                        &[range(theirs.as_ptr(), host.as_mut_ptr(), 6)],
                    )
                    .unwrap(),
            )
            .unwrap();
        assert!(matches!(
            second.adopt(buffer.as_mut_ptr(), 6, ()),
            Err(Error::NotDeviceMemory { .. })
        ));
        assert!(matches!(
            second.fence(stream.as_raw()),
            Err(Error::Driver { .. })
        ));
    }
    assert_eq!(host.as_slice().unwrap(), b"second");
}

#[test]
#[ignore = "needs the CUDA double"]
fn copies_do_not_wait_for_a_busy_stream() {
    alone(&[("CUDA_DOUBLE_STREAM_DELAY_MS", "600000")], || {
        let gpu = gpu();
        let (host, mut late) = (gpu.staging(4).unwrap(), gpu.pool().alloc(4).unwrap());
        let stream = gpu.stream().unwrap();
        // SAFETY: the buffers are never freed.
        unsafe { stream.upload(host.as_ptr(), late.as_mut_ptr(), 4) }.unwrap();
        std::mem::forget((host, late));
        let fence = stream.fence().unwrap();
        assert_eq!(contents(&gpu, &on_device(&gpu, b"soon")), b"soon");
        assert!(!fence.is_passed().unwrap());
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_device_that_orders_writes_only_for_itself_is_still_flushed() {
    alone(&[(FAIL, "cuFlushGPUDirectRDMAWrites")], || {
        assert!(gpu().flush().is_err());
        assert!(Gpu::new(1).unwrap().flush().is_err());
    });
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_failed_call_is_named_and_the_next_attempt_works() {
    if !is_child() {
        let calls = "cuInit cuDevicePrimaryCtxRetain cuStreamCreateWithPriority cuMemGetInfo cuMemAlloc \
            cuMemsetD8Async cuMemHostRegister cuEventCreate cuEventRecord cuEventQuery \
            cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuCtxPushCurrent cuIpcGetMemHandle";
        return calls
            .split_whitespace()
            .for_each(|call| run_child(&[(FAIL, &format!("{call}:1"))]));
    }
    let attempt = || {
        let gpu = Gpu::new(0)?;
        let (mut buffer, mut bytes) = (gpu.pool().alloc_zeroed(5)?, [0; 5]);
        buffer.region().device_memory().unwrap().ipc_handle()?;
        gpu.upload(b"again", &mut buffer)?;
        gpu.download(&buffer, &mut bytes).map(|()| bytes)
    };
    let (error, call) = (
        attempt().unwrap_err().to_string(),
        std::env::var(FAIL).unwrap(),
    );
    assert!(error.contains(call.trim_end_matches(":1")), "{error}");
    assert_eq!(&attempt().unwrap(), b"again");
}

#[test]
#[ignore = "needs the CUDA double"]
fn a_copy_has_stopped_when_its_failure_is_reported() {
    if !is_child() {
        run_child(&[(FAIL, "cuEventRecord:1")]);
        return run_child(&[(FAIL, "cuEventQuery:1,cuStreamQuery")]);
    }
    let gpu = gpu();
    let (mut device, mut host) = (gpu.pool().alloc(4).unwrap(), gpu.staging(4).unwrap());
    host.as_mut_slice().unwrap().copy_from_slice(b"done");
    // The crate's own waits would meet the failure too soon.
    let stream = gpu.stream().unwrap();
    // SAFETY: both buffers and the stream outlive the copy.
    unsafe {
        stream
            .upload(host.as_ptr(), device.as_mut_ptr(), 4)
            .unwrap();
        in_context(0, || sys::cuStreamSynchronize(stream.as_raw().cast()))
            .result()
            .unwrap();
    }
    host.as_mut_slice().unwrap().fill(0);
    // SAFETY: both buffers outlive the copy.
    let started = unsafe {
        gpu.start_copies(
            CopyKind::DeviceToHost,
            &[range(device.as_ptr(), host.as_mut_ptr(), 4)],
        )
    };
    assert!(started.and_then(|copy| gpu.is_done(copy)).is_err());
    assert_eq!(host.as_slice().unwrap(), b"done");
}

#[test]
#[ignore = "needs the CUDA double"]
fn an_ipc_handle_fails_where_ipc_is_forbidden_or_for_too_many_bytes() {
    let gpu = gpu();
    if !is_child() {
        let buffer = on_device(&gpu, b"x");
        let ipc_handle = to_hex(ipc_handle_of(&buffer));
        return run_child(&[("IPC_HANDLE", &ipc_handle), (FAIL, "cuIpcOpenMemHandle:1")]);
    }
    let refusal = |len| {
        gpu.open(&from_variable("IPC_HANDLE"), len)
            .err()
            .unwrap()
            .to_string()
    };
    assert!(refusal(1).contains("namespaces"));
    assert!(refusal(1 << 40).contains("fewer than"));
}
