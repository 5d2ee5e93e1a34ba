//! What the tests share.

use std::process::Command;
use std::{env, ptr, thread};

use cudarc::driver::sys;
use gpu_direct::Gpu;
use mr_registry::Buffer;
use mr_registry::device::CopyRange;

const IS_CHILD: &str = "GPU_DIRECT_TEST_CHILD";

pub fn gpu() -> Gpu {
    Gpu::new(0).unwrap_or_else(|error| panic!("{error}"))
}

pub fn range(from: *const u8, to: *mut u8, len: usize) -> CopyRange {
    CopyRange { from, to, len }
}

pub fn is_child() -> bool {
    env::var_os(IS_CHILD).is_some()
}

/// Runs the calling test again in a new process, with these variables, and requires it to pass.
pub fn run_child(variables: &[(&str, &str)]) {
    let test = thread::current()
        .name()
        .expect("libtest names its threads")
        .to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", &test, "--include-ignored", "--nocapture"])
        .env(IS_CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && out.contains(" 1 passed"),
        "with {variables:?}: {}\n{out}{err}",
        output.status
    );
}

/// Runs `body` in a process of its own.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    if is_child() {
        body()
    } else {
        run_child(variables)
    }
}

/// Bytes with no short period.
pub fn pattern(len: usize, seed: u32) -> Vec<u8> {
    let byte = |index: usize| {
        ((index as u32)
            .wrapping_add(seed << 20)
            .wrapping_mul(0x9e37_79b1)
            >> 24) as u8
    };
    (0..len).map(byte).collect()
}

pub fn on_device(gpu: &Gpu, bytes: &[u8]) -> Buffer {
    let mut buffer = gpu.pool().alloc(bytes.len()).unwrap();
    gpu.upload(bytes, &mut buffer).unwrap();
    buffer
}

pub fn contents(gpu: &Gpu, buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0xee; buffer.len()];
    gpu.download(buffer, &mut bytes).unwrap();
    bytes
}

pub fn current_context() -> sys::CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the call only stores its answer.
    unsafe { sys::cuCtxGetCurrent(&mut context) }
        .result()
        .unwrap();
    context
}

/// Runs `body` with a device's primary context current, as a framework has it.
pub fn in_context<T>(ordinal: i32, body: impl FnOnce() -> T) -> T {
    let mut context = ptr::null_mut();
    // SAFETY: the context is retained for good, and the pop undoes the push.
    unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, ordinal)
            .result()
            .unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
        let value = body();
        sys::cuCtxPopCurrent_v2(&mut context).result().unwrap();
        value
    }
}

/// Memory that a framework has allocated on GPU 0.
pub struct Foreign(u64);

impl Foreign {
    pub fn new(len: usize) -> Self {
        // SAFETY: the memory is freed once, on drop.
        Self(in_context(0, || unsafe { cudarc::driver::result::malloc_sync(len) }).unwrap())
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0 as usize + offset)
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it.
        in_context(0, || unsafe { sys::cuMemFree_v2(self.0) })
            .result()
            .unwrap();
    }
}
