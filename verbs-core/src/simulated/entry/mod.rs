//! The C interface. Each function's pointers are valid as its manual page requires.

mod device;
mod fast_path;
mod memory;
mod object;
mod queues;

use std::ffi::c_int;
use std::ptr;

use super::model::Answer;
use crate::raw::VerbsFunctions;

/// What stands in for libibverbs.
pub static FUNCTIONS: VerbsFunctions = VerbsFunctions {
    ibv_get_device_list: device::list,
    ibv_free_device_list: device::free_list,
    ibv_get_device_guid: device::guid,
    ibv_open_device: device::open,
    ibv_close_device: device::close,
    ibv_query_device: device::query,
    ibv_query_port: device::query_port,
    ibv_query_gid: device::query_gid,
    ibv_query_pkey: device::query_pkey,
    ibv_get_async_event: device::take_event,
    ibv_ack_async_event: device::acknowledge_event,
    ibv_alloc_pd: memory::create_domain,
    ibv_dealloc_pd: memory::destroy_domain,
    ibv_reg_mr: memory::register,
    ibv_dereg_mr: memory::deregister,
    ibv_create_comp_channel: queues::create_channel,
    ibv_destroy_comp_channel: queues::destroy_channel,
    ibv_create_cq: queues::create_queue,
    ibv_destroy_cq: queues::destroy_queue,
    ibv_get_cq_event: queues::take_event,
    ibv_ack_cq_events: queues::acknowledge_events,
    ibv_create_qp: queues::create_pair,
    ibv_modify_qp: queues::modify_pair,
    ibv_query_qp: queues::query_pair,
    ibv_destroy_qp: queues::destroy_pair,
    _ibv_query_gid_ex: Some(device::query_gid_entry),
    ibv_reg_mr_iova2: Some(memory::register_at),
    ibv_reg_dmabuf_mr: None,
    ibv_is_fork_initialized: Some(memory::fork_status),
};

/// For calls that return an errno.
fn errno_of(answer: Answer) -> c_int {
    answer.err().unwrap_or(0)
}

/// For calls that return -1 and set errno.
fn or_minus_one(answer: Answer) -> c_int {
    answer.map_or_else(|errno| fail(errno, -1), |()| 0)
}

/// For calls that return null and set errno.
fn or_null<T>(answer: Answer<*mut T>) -> *mut T {
    answer.unwrap_or_else(|errno| fail(errno, ptr::null_mut()))
}

fn fail<T>(errno: c_int, result: T) -> T {
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    result
}
