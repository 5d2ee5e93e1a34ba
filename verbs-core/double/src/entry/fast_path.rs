//! Posting, polling and arming, which a caller reaches through the context's table.

use std::ffi::c_int;
use std::iter;

use verbs_core::raw::*;

use crate::nic::{self, Request};

pub fn table() -> ibv_context_ops {
    ibv_context_ops {
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        ..Default::default()
    }
}

/// # Safety
/// `list` holds `count` segments.
unsafe fn only_segment(list: *const ibv_sge, count: c_int) -> Result<ibv_sge, c_int> {
    match count {
        0 => Ok(ibv_sge::default()),
        // SAFETY: the caller's promise.
        1 => Ok(unsafe { *list }),
        _ => Err(libc::EINVAL),
    }
}

/// # Safety
/// `raw` is a valid request.
unsafe fn decode(raw: &ibv_send_wr) -> Result<Request, c_int> {
    // SAFETY: the list is the request's own, and both unions hold plain numbers.
    let (local, remote, immediate) = unsafe {
        let local = only_segment(raw.sg_list, raw.num_sge)?;
        (local, raw.wr.rdma, raw.__bindgen_anon_1.imm_data)
    };
    Ok(Request {
        id: raw.wr_id,
        opcode: raw.opcode,
        is_signalled: raw.send_flags & IBV_SEND_SIGNALED != 0,
        is_inline: raw.send_flags & IBV_SEND_INLINE != 0,
        local,
        remote: ibv_sge {
            addr: remote.remote_addr,
            length: local.length,
            lkey: remote.rkey,
        },
        immediate,
    })
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let mut nic = nic::lock();
    nic.counts.doorbells += 1;
    // SAFETY: the queue pair is alive, the list and its memory are valid, and `refused` is writable.
    unsafe {
        let number = (*pair).qp_num as usize;
        while let Some(raw) = next.as_ref() {
            if let Err(errno) = decode(raw).and_then(|request| nic.post_send(number, &request)) {
                *refused = next;
                return errno;
            }
            next = raw.next;
        }
    }
    0
}

unsafe extern "C" fn post_recv(
    pair: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    let mut nic = nic::lock();
    // SAFETY: as in `post_send`.
    unsafe {
        let pair = &mut nic.queue_pairs[(*pair).qp_num as usize];
        while let Some(raw) = next.as_ref() {
            let room = only_segment(raw.sg_list, raw.num_sge);
            if let Err(errno) = room.and_then(|room| pair.post_receive(raw.wr_id, room)) {
                *refused = next;
                return errno;
            }
            next = raw.next;
        }
    }
    0
}

unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the queue is alive.
    let queue = unsafe { (*queue).handle } as usize;
    let (mut nic, mut count) = (nic::lock(), 0);
    for entry in iter::from_fn(|| nic.poll(queue)).take(room as usize) {
        // SAFETY: the caller has room for this many.
        unsafe { out.add(count).write(entry) };
        count += 1;
    }
    count as c_int
}

unsafe extern "C" fn req_notify_cq(queue: *mut ibv_cq, _solicited_only: c_int) -> c_int {
    // SAFETY: the queue is alive.
    let queue = unsafe { (*queue).handle } as usize;
    nic::lock().completion_queues[queue].is_armed = true;
    0
}
