//! Finding, opening and asking about the device.

use std::ffi::{c_char, c_int};
use std::net::Ipv4Addr;
use std::os::fd::IntoRawFd;
use std::ptr;

use rustix::event::{EventfdFlags, eventfd};
use verbs_core::raw::*;

use super::{fail, fast_path, hand_out, take_back};
use crate::nic::READ_DEPTH;

pub const DEVICE_NAME: &str = "double0";

entry_points! {
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
        let mut device = ibv_device {
            transport_type: IBV_TRANSPORT_IB,
            ..Default::default()
        };
        for (place, byte) in device.name.iter_mut().zip(DEVICE_NAME.bytes()) {
            *place = byte as c_char;
        }
        // SAFETY: the count is null or writable.
        if let Some(count) = unsafe { count.as_mut() } {
            *count = 1;
        }
        hand_out([hand_out(device), ptr::null_mut()]).cast()
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) {
        // SAFETY: both were handed out above.
        unsafe { take_back(take_back(list.cast::<[*mut ibv_device; 2]>())[0]) };
    }

    fn ibv_get_device_guid(_: *mut ibv_device) -> __be64 {
        1_u64.to_be()
    }

    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        match eventfd(0, EventfdFlags::CLOEXEC) {
            Ok(events) => hand_out(ibv_context {
                device,
                ops: fast_path::table(),
                async_fd: events.into_raw_fd(),
                ..Default::default()
            }),
            Err(errno) => fail(errno.raw_os_error(), ptr::null_mut()),
        }
    }

    fn ibv_close_device(context: *mut ibv_context) -> c_int {
        // SAFETY: the context was handed out above, and owns the descriptor.
        unsafe { libc::close(take_back(context).async_fd) }
    }

    fn ibv_query_device(_: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
        let limits = ibv_device_attr {
            phys_port_cnt: 1,
            max_mr_size: u64::MAX,
            max_mr: 1 << 24,
            max_qp: 1 << 17,
            max_qp_wr: 1 << 15,
            max_cqe: 1 << 22,
            max_sge: 1,
            max_sge_rd: 1,
            max_qp_rd_atom: READ_DEPTH.into(),
            max_qp_init_rd_atom: READ_DEPTH.into(),
            ..Default::default()
        };
        // SAFETY: the output is writable.
        unsafe { out.write(limits) };
        0
    }

    fn ibv_query_port(_: *mut ibv_context, _: u8, out: *mut _compat_ibv_port_attr) -> c_int {
        let port = ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: 1,
            pkey_tbl_len: 1,
            max_msg_sz: 1 << 30,
            link_layer: IBV_LINK_LAYER_ETHERNET as u8,
            ..Default::default()
        };
        // SAFETY: verbs-core and the header's inline function both pass the whole struct.
        unsafe { out.cast::<ibv_port_attr>().write(port) };
        0
    }

    fn ibv_query_gid(_: *mut ibv_context, _: u8, _: c_int, out: *mut ibv_gid) -> c_int {
        let raw = Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
        // SAFETY: the output is writable.
        unsafe { out.write(ibv_gid { raw }) };
        0
    }

    fn ibv_query_pkey(_: *mut ibv_context, _: u8, _: c_int, out: *mut __be16) -> c_int {
        // SAFETY: the output is writable.
        unsafe { out.write(0xffff) };
        0
    }

    fn ibv_get_async_event(_: *mut ibv_context, _: *mut ibv_async_event) -> c_int {
        fail(libc::EAGAIN, -1)
    }

    fn ibv_ack_async_event(_: *mut ibv_async_event) {}
}
