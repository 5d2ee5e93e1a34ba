//! Protection domains and registrations.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use verbs_core::raw::*;

use super::{fail, hand_out, take_back};
use crate::nic;

entry_points! {
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        hand_out(ibv_pd { context, handle: 0 })
    }

    fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int {
        // SAFETY: it was handed out above.
        unsafe { take_back(domain) };
        0
    }

    fn ibv_reg_mr(domain: *mut ibv_pd, start: *mut c_void, len: usize, access: c_int) -> *mut ibv_mr {
        register(domain, start, len, access as c_uint)
    }

    fn ibv_reg_mr_iova2(
        domain: *mut ibv_pd,
        start: *mut c_void,
        len: usize,
        address: u64,
        access: c_uint,
    ) -> *mut ibv_mr {
        if address != start as u64 {
            return fail(libc::EOPNOTSUPP, ptr::null_mut());
        }
        register(domain, start, len, access)
    }

    fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
        // SAFETY: it was handed out by `register`.
        nic::lock().memory.deregister(unsafe { take_back(region) }.lkey);
        0
    }
}

fn register(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_uint) -> *mut ibv_mr {
    let mut nic = nic::lock();
    nic.counts.registrations += 1;
    nic.counts.relaxed_registrations += u64::from(access & IBV_ACCESS_RELAXED_ORDERING != 0);
    let start = addr as u64;
    let key = nic.memory.register(start..start + length as u64, access);
    hand_out(ibv_mr {
        pd,
        addr,
        length,
        lkey: key,
        rkey: key,
        ..Default::default()
    })
}
