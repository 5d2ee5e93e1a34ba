//! Completion channels, completion queues and queue pairs.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::ptr;

use verbs_core::raw::*;

use super::{fail, hand_out, take_back};
use crate::nic::{self, Channel, CompletionQueue, INLINE_BYTES, QueuePair};

/// The C struct of a channel has no handle of its own.
#[repr(C)]
struct KeyedChannel {
    raw: ibv_comp_channel,
    key: usize,
}

entry_points! {
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        let Ok(channel) = Channel::new() else {
            return fail(libc::EMFILE, ptr::null_mut());
        };
        let raw = ibv_comp_channel { context, fd: channel.bell.as_raw_fd(), refcnt: 0 };
        let key = nic::lock().channels.insert(channel);
        hand_out(KeyedChannel { raw, key }).cast()
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
        // SAFETY: it was handed out above.
        let channel = unsafe { take_back(channel.cast::<KeyedChannel>()) };
        nic::lock().channels.remove(channel.key);
        0
    }

    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel,
        queue: *mut *mut ibv_cq,
        user_data: *mut *mut c_void,
    ) -> c_int {
        let mut nic = nic::lock();
        // SAFETY: the channel is alive.
        let key = unsafe { (*channel.cast::<KeyedChannel>()).key };
        let Some(address) = nic.channels[key].take_event() else {
            return fail(libc::EAGAIN, -1);
        };
        let event = address as *mut ibv_cq;
        // SAFETY: the outputs are writable, and a queue's events go when it does.
        unsafe { (*queue, *user_data) = (event, (*event).cq_context) };
        0
    }

    fn ibv_ack_cq_events(_: *mut ibv_cq, _: c_uint) {}

    fn ibv_create_cq(
        context: *mut ibv_context,
        cqe: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        _: c_int,
    ) -> *mut ibv_cq {
        let queues = &mut nic::lock().completion_queues;
        let handle = queues.vacant_key() as u32;
        let raw = hand_out(ibv_cq { context, channel, cq_context, handle, cqe, ..Default::default() });
        // SAFETY: the channel is null or alive.
        let channel = unsafe { channel.cast::<KeyedChannel>().as_ref() }.map(|it| it.key);
        queues.insert(CompletionQueue::new(raw as usize, channel, cqe as usize));
        raw
    }

    fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int {
        let mut nic = nic::lock();
        // SAFETY: it was handed out above.
        nic.destroy_completion_queue(unsafe { take_back(queue) }.handle as usize);
        0
    }

    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the attributes are readable.
        let ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, .. } = unsafe { *attr };
        if qp_type != IBV_QPT_RC || cap.max_inline_data > INLINE_BYTES {
            return fail(libc::EINVAL, ptr::null_mut());
        }
        // SAFETY: the domain and both queues are alive.
        let (context, sends, receives) = unsafe { ((*pd).context, (*send_cq).handle, (*recv_cq).handle) };
        let pair = QueuePair::new(sends as usize, receives as usize, cap);
        let qp_num = nic::lock().queue_pairs.insert(pair) as u32;
        hand_out(ibv_qp { context, pd, send_cq, recv_cq, qp_num, qp_type, ..Default::default() })
    }

    fn ibv_modify_qp(pair: *mut ibv_qp, attr: *mut ibv_qp_attr, _: c_int) -> c_int {
        // SAFETY: the queue pair is alive, and the attributes are readable.
        let (number, attr) = unsafe { ((*pair).qp_num, &*attr) };
        nic::lock().change_state(number as usize, attr).err().unwrap_or(0)
    }

    fn ibv_query_qp(pair: *mut ibv_qp, attr: *mut ibv_qp_attr, _: c_int, _: *mut ibv_qp_init_attr) -> c_int {
        // SAFETY: the queue pair is alive, and the attributes are writable.
        unsafe { (*attr).qp_state = nic::lock().queue_pairs[(*pair).qp_num as usize].state };
        0
    }

    fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int {
        // SAFETY: it was handed out above.
        nic::lock().destroy_queue_pair(unsafe { take_back(pair) }.qp_num as usize);
        0
    }
}
