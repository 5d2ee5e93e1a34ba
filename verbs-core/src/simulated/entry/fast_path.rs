//! Posting, polling and arming, which a caller reaches through the context's table.

use std::ffi::c_int;
use std::{iter, slice};

use super::object::find;
use crate::raw::*;
use crate::simulated::model::{Answer, Kind, MAX_SEGMENTS, Request};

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
/// `list` holds `count` segments for `'a`.
#[inline(always)]
unsafe fn segments<'a>(list: *const ibv_sge, count: c_int) -> Answer<&'a [ibv_sge]> {
    match count as usize {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        count @ ..=MAX_SEGMENTS => Ok(unsafe { slice::from_raw_parts(list, count) }),
        _ => Err(libc::EINVAL),
    }
}

#[inline(always)]
fn decode(raw: &ibv_send_wr, local: &[ibv_sge]) -> Answer<Request> {
    // SAFETY: both unions hold plain numbers.
    let (remote, immediate) = unsafe { (raw.wr.rdma, raw.__bindgen_anon_1.imm_data) };
    let (kind, immediate) = match raw.opcode {
        IBV_WR_SEND => (Kind::Send, None),
        IBV_WR_SEND_WITH_IMM => (Kind::Send, Some(immediate)),
        IBV_WR_RDMA_WRITE => (Kind::Write, None),
        IBV_WR_RDMA_WRITE_WITH_IMM => (Kind::Write, Some(immediate)),
        IBV_WR_RDMA_READ => (Kind::Read, None),
        _ => return Err(libc::EINVAL),
    };
    let len = (local.iter()).try_fold(0_u32, |len, it| len.checked_add(it.length));
    Ok(Request {
        id: raw.wr_id,
        kind,
        flags: raw.send_flags,
        len: len.ok_or(libc::EINVAL)?,
        immediate,
        remote_address: remote.remote_addr,
        rkey: remote.rkey,
    })
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair is alive, the list and its memory are valid, and `refused` is writable.
    unsafe {
        let (runner, key) = find(pair);
        runner.with(|model| {
            let short_cut = model.ring_doorbell(key);
            while let Some(raw) = next.as_ref() {
                if let Some(cut) = &short_cut
                    && let Ok(local @ ([] | [_])) = segments(raw.sg_list, raw.num_sge)
                    && let Ok(request) = decode(raw, local)
                    && model.post_at_once(key, cut, &request, local.first())
                {
                    next = raw.next;
                    continue;
                }
                let posted = segments(raw.sg_list, raw.num_sge)
                    .and_then(|local| model.post_send(key, decode(raw, local)?, local));
                if let Err(errno) = posted {
                    *refused = next;
                    return errno;
                }
                next = raw.next;
            }
            0
        })
    }
}

unsafe extern "C" fn post_recv(
    pair: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let (runner, key) = find(pair);
        runner.with(|model| {
            while let Some(raw) = next.as_ref() {
                let room = segments(raw.sg_list, raw.num_sge);
                if let Err(errno) = room.and_then(|room| model.post_receive(key, raw.wr_id, room)) {
                    *refused = next;
                    return errno;
                }
                next = raw.next;
            }
            0
        })
    }
}

unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the queue is alive.
    let (runner, key) = unsafe { find(queue) };
    runner.with(|model| {
        let mut count = 0;
        for completion in iter::from_fn(|| model.poll(key)).take(room.max(0) as usize) {
            // SAFETY: the caller has room for this many.
            unsafe { out.add(count).write(completion) };
            count += 1;
        }
        count as c_int
    })
}

unsafe extern "C" fn req_notify_cq(queue: *mut ibv_cq, solicited_only: c_int) -> c_int {
    if solicited_only != 0 {
        return libc::EOPNOTSUPP;
    }
    // SAFETY: the queue is alive.
    let (runner, key) = unsafe { find(queue) };
    runner.with(|model| model.queues[key].is_armed = true);
    0
}
