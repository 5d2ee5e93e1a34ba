//! IPC handles. Each is CUDA's handle, which stands for a whole allocation, and an offset in that.

use std::ptr;

use mr_registry::device::{IpcHandle, IpcMapping};
use parking_lot::Mutex;

use crate::driver::{Context, check_not_forked, cuda, log_leak, sys};
use crate::{Error, Result};

const HANDLE_LEN: usize = size_of::<sys::CUipcMemHandle>();

/// What this process has exported, since the driver will not open a handle where it was made.
static EXPORTS: Mutex<Vec<ExportedRange>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq)]
struct ExportedRange {
    context: Context,
    ipc_handle: IpcHandle,
    start: u64,
    len: usize,
}

/// A range that has an IPC handle, until this is dropped.
pub(crate) struct IpcExport(ExportedRange);

impl IpcExport {
    pub fn new(context: Context, start: u64, len: usize) -> Result<Self> {
        let allocation = context.allocation_of(start)?;
        let mut handle = sys::CUipcMemHandle {
            reserved: [0; HANDLE_LEN],
        };
        // SAFETY: the call only stores its answer.
        context.run(|| unsafe { cuda!(cuIpcGetMemHandle(&mut handle, allocation.start)) })?;
        let mut ipc_handle: IpcHandle = [0; _];
        ipc_handle[..HANDLE_LEN].copy_from_slice(&handle.reserved.map(|byte| byte as u8));
        ipc_handle[HANDLE_LEN..].copy_from_slice(&(start - allocation.start).to_le_bytes());
        let entry = ExportedRange {
            context,
            ipc_handle,
            start,
            len,
        };
        EXPORTS.lock().push(entry);
        Ok(Self(entry))
    }

    pub fn ipc_handle(&self) -> IpcHandle {
        self.0.ipc_handle
    }
}

impl Drop for IpcExport {
    fn drop(&mut self) {
        if check_not_forked().is_ok() {
            let mut exports = EXPORTS.lock();
            if let Some(index) = exports.iter().position(|entry| *entry == self.0) {
                exports.swap_remove(index);
            }
        }
    }
}

struct IpcImport {
    start: u64,
    /// The allocation to close, unless it is this process's own.
    mapping: Option<(Context, u64)>,
}

pub(crate) fn open(
    context: Context,
    ipc_handle: &IpcHandle,
    len: usize,
) -> Result<Box<dyn IpcMapping>> {
    check_not_forked()?;
    let own = (EXPORTS.lock().iter().copied())
        .filter(|entry| entry.ipc_handle == *ipc_handle)
        .max_by_key(|entry| entry.len);
    match own {
        Some(entry) if len > entry.len => Err(Error::ShortPassport(len)),
        Some(entry) => {
            context.reach(entry.context)?;
            Ok(Box::new(IpcImport {
                start: entry.start,
                mapping: None,
            }))
        }
        None => Ok(Box::new(import(context, ipc_handle, len)?)),
    }
}

/// The driver counts how often a context has opened a handle, so each import has its own share.
fn import(context: Context, ipc_handle: &IpcHandle, len: usize) -> Result<IpcImport> {
    let reserved = std::array::from_fn(|index| ipc_handle[index] as _);
    let offset = u64::from_le_bytes(std::array::from_fn(|index| ipc_handle[HANDLE_LEN + index]));
    let handle = sys::CUipcMemHandle { reserved };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    let mut base = 0;
    // SAFETY: the call checks the handle, and only stores its answer.
    context.run(|| unsafe { cuda!(cuIpcOpenMemHandle_v2(&mut base, handle, flags)) })?;
    let import = IpcImport {
        start: base.saturating_add(offset),
        mapping: Some((context, base)),
    };
    match context.allocation_of(base) {
        Ok(allocation) if import.start.saturating_add(len as u64) > allocation.end => {
            return Err(Error::ShortPassport(len));
        }
        Ok(_) => {}
        // NVIDIA promises an answer only for a process's own allocations.
        Err(error) => tracing::debug!(%error, "an IPC handle's length goes unchecked"),
    }
    Ok(import)
}

impl IpcMapping for IpcImport {
    fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start as usize)
    }
}

impl Drop for IpcImport {
    fn drop(&mut self) {
        if let Some((context, base)) = self.mapping {
            // SAFETY: this undoes the one open that gave `base`.
            let closed = context.run(|| unsafe { cuda!(cuIpcCloseMemHandle(base)) });
            log_leak("a peer's device memory", closed);
        }
    }
}
