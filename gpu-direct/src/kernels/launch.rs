//! Loading the PTX, and starting a kernel.

use std::ffi::{CStr, c_void};
use std::ptr;

use parking_lot::Mutex;

use super::DType;
use crate::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use crate::driver::{Card, Handle, cuda, sys};
use crate::{Error, Gpu, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// As the kernels' launch bounds say.
const BLOCK_THREADS: usize = 256;
/// Several times what a multiprocessor holds at once, so that the last round is a small part.
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;

/// A GPU's kernels, which the driver compiles on first use. They are never unloaded.
pub(crate) struct Module {
    max_blocks: usize,
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    module: Option<Handle<sys::CUmod_st>>,
    functions: Vec<(&'static CStr, Handle<sys::CUfunc_st>)>,
}

impl Module {
    pub fn new(card: Card) -> Result<Self> {
        let multiprocessors = card.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            max_blocks: multiprocessors.max(1) as usize * BLOCKS_PER_MULTIPROCESSOR,
            loaded: Mutex::default(),
        })
    }

    /// The GPU's context must be current.
    fn function(&self, name: &'static CStr) -> Result<sys::CUfunction> {
        let mut loaded = self.loaded.lock();
        if let Some((_, function)) = loaded.functions.iter().find(|(known, _)| *known == name) {
            return Ok(function.0);
        }
        let mut module = loaded.module.map_or(ptr::null_mut(), |module| module.0);
        if module.is_null() {
            // SAFETY: the text ends with a NUL.
            unsafe { cuda!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
            loaded.module = Some(Handle(module));
        }
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the call only stores its answer.
        unsafe { cuda!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        loaded.functions.push((name, Handle(function)));
        Ok(function)
    }
}

/// The first field of every kernel's arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Extent {
    count: u64,
    is_aligned: u64,
}

impl Extent {
    /// Checks the arrays' addresses, because a kernel's fault ends the context for the whole process.
    pub fn new(count: usize, arrays: impl IntoIterator<Item = (u64, DType)>) -> Result<Self> {
        let mut is_aligned = true;
        for (address, element) in arrays {
            if count > 0 && (address == 0 || !address.is_multiple_of(element.size() as u64)) {
                return Err(Error::Launch(
                    "an array is null, or not aligned to its elements",
                ));
            }
            is_aligned &= address.is_multiple_of(16);
        }
        Ok(Self {
            count: count as u64,
            is_aligned: is_aligned.into(),
        })
    }

    /// The threads that have work, if the narrowest array has this type.
    pub fn threads(self, element: DType) -> usize {
        let lanes = if self.is_aligned == 1 {
            16 / element.size()
        } else {
            1
        };
        (self.count as usize).div_ceil(lanes)
    }
}

impl Gpu {
    /// # Safety
    /// `arguments` is the twin of the structure that the kernel takes, and the conditions in the
    /// [module's documentation](super) hold.
    pub(super) unsafe fn launch<A>(
        &self,
        stream: *mut c_void,
        name: &'static CStr,
        threads: usize,
        arguments: &mut A,
    ) -> Result<()> {
        if threads == 0 {
            return Ok(());
        }
        mr_registry::device::late::check()?;
        let module = &self.0.module;
        let blocks = threads.div_ceil(BLOCK_THREADS).min(module.max_blocks) as u32;
        let mut parameters = [ptr::from_mut(arguments).cast()];
        self.0.context.run(|| {
            let (function, threads) = (module.function(name)?, BLOCK_THREADS as u32);
            let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
            // SAFETY: the driver copies the arguments before it returns. The caller vouches for them.
            unsafe {
                cuda!(cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream.cast(),
                    parameters,
                    extra
                ))
            }
        })
    }
}
