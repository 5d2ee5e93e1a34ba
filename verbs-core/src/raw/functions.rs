//! The function tables, and the two ways to fill them.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::generated::{self, *};
#[cfg(not(feature = "rdma-sys"))]
use super::loaded;
use crate::Unavailable;

/// Declares a table of C functions and a `fill` constructor for it.
///
/// An optional function is one that older libraries lack. It names the `rdma-sys` item that
/// provides it, if there is one.
macro_rules! function_table {
    (
        $(#[$doc:meta])*
        $table:ident from $library:literal;
        required { $($name:ident($($arg:ty),*) $(-> $ret:ty)?;)* }
        optional { $($opt:ident($($opt_arg:ty),*) -> $opt_ret:ty $(= $linked:ident)?;)* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct $table {
            $(
                #[doc = concat!("`", stringify!($name), "`.")]
                pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,
            )*
            $(
                #[doc = concat!("`", stringify!($opt), "`, where the library has it.")]
                pub $opt: Option<unsafe extern "C" fn($($opt_arg),*) -> $opt_ret>,
            )*
        }

        // Holds every signature to bindgen's. An unused constant links nothing.
        const _: $table = $table {
            $($name: generated::$name,)*
            $($opt: Some(generated::$opt),)*
        };

        impl $table {
            /// A base for test tables, whose functions abort if they are called.
            #[cfg(test)]
            #[allow(dead_code)]
            pub(crate) const UNREACHABLE: Self = Self {
                $($name: {
                    unsafe extern "C" fn absent($(_: $arg),*) $(-> $ret)? {
                        unreachable!(stringify!($name))
                    }
                    absent
                },)*
                $($opt: None,)*
            };

            #[cfg(not(feature = "rdma-sys"))]
            fn fill() -> Result<Self, Unavailable> {
                let library = loaded::Library::open($library)?;
                // SAFETY: each field has the type that the C header gives its symbol.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name))?,)*
                        $($opt: library.function(stringify!($opt)).ok(),)*
                    })
                }
            }

            #[cfg(feature = "rdma-sys")]
            fn fill() -> Result<Self, Unavailable> {
                // SAFETY: both crates declare the same C functions, over structs whose layouts
                // `layout_tests` compares.
                unsafe {
                    Ok(Self {
                        $($name: linked::function(rdma_sys::$name as *const ()),)*
                        $($opt: None $(.or(Some(linked::function(rdma_sys::$linked as *const ()))))?,)*
                    })
                }
            }
        }
    };
}

function_table! {
    /// The functions of libibverbs.
    VerbsFunctions from "libibverbs.so.1";
    required {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_get_device_guid(*mut ibv_device) -> __be64;
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut __be16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, c_uint);
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
    }
    optional {
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr = ibv_reg_mr_iova2;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr = ibv_reg_dmabuf_mr;
        ibv_is_fork_initialized() -> ibv_fork_status = ibv_is_fork_initialized;
    }
}

function_table! {
    /// The functions of librdmacm.
    CmFunctions from "librdmacm.so.1";
    required {
        rdma_create_event_channel() -> *mut rdma_event_channel;
        rdma_destroy_event_channel(*mut rdma_event_channel);
        rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
        rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_establish(*mut rdma_cm_id) -> c_int;
        rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_disconnect(*mut rdma_cm_id) -> c_int;
    }
    optional {}
}

/// The functions of libibverbs, which is loaded on the first call and never unloaded.
///
/// # Errors
/// If the library is missing, or lacks a required function.
pub fn verbs() -> Result<&'static VerbsFunctions, Unavailable> {
    static TABLE: OnceLock<Result<VerbsFunctions, Unavailable>> = OnceLock::new();
    #[cfg(feature = "simulated-nic")]
    if crate::simulated::is_installed() {
        return Ok(&crate::simulated::FUNCTIONS);
    }
    let table = TABLE.get_or_init(VerbsFunctions::fill);
    table.as_ref().map_err(Clone::clone)
}

/// The functions of librdmacm, which is loaded on the first call and never unloaded.
///
/// # Errors
/// If the library is missing or lacks a required function, or if the simulated NIC is installed.
pub fn cm() -> Result<&'static CmFunctions, Unavailable> {
    static TABLE: OnceLock<Result<CmFunctions, Unavailable>> = OnceLock::new();
    #[cfg(feature = "simulated-nic")]
    if crate::simulated::is_installed() {
        return Err(Unavailable::NoConnectionManager);
    }
    let table = TABLE.get_or_init(CmFunctions::fill);
    table.as_ref().map_err(Clone::clone)
}

#[cfg(feature = "rdma-sys")]
mod linked {
    /// # Safety
    /// `F` is a function pointer type that matches the function at `address`.
    pub(super) unsafe fn function<F: Copy>(address: *const ()) -> F {
        const { assert!(size_of::<F>() == size_of::<*const ()>()) };
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&address) }
    }
}
