//! IPC handles.

use std::{array, env};

use gpu_direct::Gpu;
use mr_registry::Buffer;
use mr_registry::device::{CopyKind, Device, IpcHandle, IpcMapping};

use crate::support::*;

pub fn ipc_handle_of(buffer: &Buffer) -> IpcHandle {
    buffer
        .region()
        .device_memory()
        .unwrap()
        .ipc_handle()
        .unwrap()
}

pub fn to_hex(ipc_handle: IpcHandle) -> String {
    ipc_handle.map(|byte| format!("{byte:02x}")).concat()
}

pub fn from_variable(name: &str) -> IpcHandle {
    let hex = env::var(name).unwrap();
    array::from_fn(|index| u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap())
}

pub fn read(gpu: &Gpu, opened: &dyn IpcMapping, offset: usize, len: usize) -> Vec<u8> {
    let mut copy = gpu.pool().alloc(len).unwrap();
    // SAFETY: the exporter leaves the range alone.
    unsafe {
        gpu.copy(
            CopyKind::DeviceToDevice,
            opened.as_ptr().wrapping_add(offset),
            copy.as_mut_ptr(),
            len,
        )
    }
    .unwrap();
    contents(gpu, &copy)
}

#[test]
#[ignore = "needs a CUDA driver"]
fn another_process_reads_and_writes_two_parts_of_one_allocation() {
    let gpu = gpu();
    if is_child() {
        let open = |name| gpu.open(&from_variable(name), 1000).unwrap();
        let (first, again, second) = (open("FIRST"), open("FIRST"), open("SECOND"));
        drop(first);
        assert_eq!(read(&gpu, &*again, 0, 1000), pattern(1000, 1));
        drop(again);
        assert_eq!(read(&gpu, &*second, 0, 1000), pattern(1000, 2));
        // SAFETY: the parent waits for this process.
        unsafe {
            gpu.copy(
                CopyKind::HostToDevice,
                pattern(1000, 3).as_ptr(),
                second.as_ptr(),
                1000,
            )
        }
        .unwrap();
        return;
    }
    let memory = Foreign::new(2 << 20);
    let [first, second] = [(4096, 1), (70_001, 2)].map(|(offset, seed)| {
        // SAFETY: the parts are apart, and drop before the memory.
        let mut part = unsafe { gpu.adopt(memory.at(offset), 1000, ()) }.unwrap();
        gpu.upload(&pattern(1000, seed), &mut part).unwrap();
        part
    });
    run_child(&[
        ("FIRST", &to_hex(ipc_handle_of(&first))),
        ("SECOND", &to_hex(ipc_handle_of(&second))),
    ]);
    assert_eq!(contents(&gpu, &second), pattern(1000, 3));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_process_opens_its_own_ipc_handle() {
    let gpu = gpu();
    let buffer = on_device(&gpu, b"own");
    let (ipc_handle, region) = (ipc_handle_of(&buffer), buffer.region());
    assert_eq!(ipc_handle_of(&buffer), ipc_handle);
    assert!(gpu.open(&ipc_handle, region.len() + 1).is_err());
    let opened = gpu.open(&ipc_handle, region.len()).unwrap();
    assert_eq!(
        read(
            &gpu,
            &*opened,
            buffer.as_ptr().addr() - region.as_ptr().addr(),
            3
        ),
        b"own"
    );
    drop(opened);
    assert_eq!(contents(&gpu, &buffer), b"own");
}
