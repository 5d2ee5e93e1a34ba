//! Calling the driver. `cudarc`'s functions return an enum, so with them a code that a newer driver
//! has added would be undefined behaviour. Only their declarations are used.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use super::sys;
use crate::{Error, Result};

/// Calls the driver, and gives a `Result<()>`. The function must be among `load`'s symbols.
macro_rules! cuda {
    ($function:ident $arguments:tt) => {
        $crate::driver::call::check(stringify!($function), cuda!(code of $function $arguments))
    };
    (code of $function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::driver::call::Symbol;
        static SYMBOL: Symbol = Symbol::new(stringify!($function));
        let declared: unsafe fn($(cuda!(@type_of $argument)),*) -> _ = $crate::driver::sys::$function;
        SYMBOL.like(declared)($($argument),*)
    }};
    (@type_of $argument:expr) => { _ };
}
pub(crate) use cuda;

/// The type of a function of `cudarc`'s.
pub(crate) trait Declaration {
    /// That of the C function behind it, with a plain number as its result.
    type Real: Copy;
}

macro_rules! declarations {
    () => {
        impl Declaration for unsafe fn() -> sys::CUresult {
            type Real = unsafe extern "C" fn() -> u32;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> sys::CUresult {
            type Real = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        declarations!($($rest)*);
    };
}
declarations!(A B C D E F G H I J K);

/// One of the driver's functions, which is looked up on first use.
pub(crate) struct Symbol(&'static str, OnceLock<unsafe extern "C" fn()>);

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self(name, OnceLock::new())
    }

    /// # Safety
    /// The declaration is that of this function.
    #[inline]
    pub unsafe fn like<D: Declaration>(&self, _declared: D) -> D::Real {
        // SAFETY: the caller's promise.
        unsafe { self.get() }
    }

    /// # Safety
    /// `F` is the type of a pointer to this function.
    #[inline]
    unsafe fn get<F: Copy>(&self) -> F {
        // SAFETY: the library is never unloaded, and the caller vouches for the type.
        unsafe {
            let find = || *(sys::culib().get(self.0.as_bytes())).expect("`load` has found it");
            std::mem::transmute_copy(self.1.get_or_init(find))
        }
    }
}

#[inline]
pub(crate) fn check(call: &'static str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(failure(call, code)),
    }
}

#[cold]
fn failure(call: &'static str, code: u32) -> Error {
    static NAME_OF: Symbol = Symbol::new("cuGetErrorName");
    let mut name = ptr::null();
    // SAFETY: that is its type. It stores a static C string, or null for a code that it does not know.
    let name = unsafe {
        NAME_OF.get::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>()(code, &mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name))
    };
    Error::Driver {
        call,
        code,
        name: name.unwrap_or(c"an unknown error").to_string_lossy().into(),
    }
}
