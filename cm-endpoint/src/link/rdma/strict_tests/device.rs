//! Makes any device as strict as a small mlx5: a send slot is freed only by polling, and receives
//! are reported before sends. It sits in the context's table of fast-path functions.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::iter;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use verbs_core::raw::{self, ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_wc};

use crate::link::rdma::Nics;
use crate::support::{Way, endpoint};
use crate::{Endpoint, RdmaConfig};

/// By the address of the context.
static DEVICES: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

struct Device {
    real: raw::ibv_context_ops,
    depth: usize,
    completions: usize,
    /// By the address of the completion queue.
    queues: BTreeMap<usize, Queue>,
}

#[derive(Default)]
struct Queue {
    pair: usize,
    sends: VecDeque<u64>,
    receives: usize,
    most_sends: usize,
    ready: VecDeque<ibv_wc>,
}

// SAFETY: the table holds only pointers to functions.
unsafe impl Send for Device {}

/// An endpoint with one port, whose device has these limits.
pub struct Strict {
    pub endpoint: Endpoint,
    context: usize,
}

impl Strict {
    pub fn new(depth: u32, completions: u32) -> Self {
        let nics = Nics::open(&RdmaConfig::default()).unwrap().0;
        let mut nic = nics.into_iter().find(|it| it.describe().is_ok()).unwrap();
        (nic.limits.max_queue_depth, nic.limits.max_completions) = (depth, completions);
        let context = nic.context().as_raw();
        // SAFETY: the context is open and nothing uses it yet.
        let ops = unsafe { &mut (*context).ops };
        let device = Device {
            real: *ops,
            depth: depth as usize,
            completions: completions as usize,
            queues: BTreeMap::new(),
        };
        DEVICES.lock().insert(context as usize, device);
        ops.post_send = Some(post_send);
        ops.post_recv = Some(post_recv);
        ops.poll_cq = Some(poll_cq);
        Self {
            endpoint: endpoint(Way::ByHand.config()).with_nics(Nics(vec![nic])),
            context: context as usize,
        }
    }

    /// For each queue pair, the most send slots that were ever taken.
    pub fn most_sends(&self) -> Vec<usize> {
        let device = device(self.context);
        device.queues.values().map(|it| it.most_sends).collect()
    }

    /// # Safety
    /// Every queue pair that the endpoint has made is alive.
    pub unsafe fn break_every_queue_pair(&self) {
        let modify = raw::verbs().unwrap().ibv_modify_qp;
        for queue in device(self.context).queues.values() {
            let mut attr = raw::ibv_qp_attr {
                qp_state: raw::IBV_QPS_ERR,
                ..Default::default()
            };
            // SAFETY: promised by the caller.
            let code = unsafe { modify(queue.pair as _, &mut attr, raw::IBV_QP_STATE as c_int) };
            assert_eq!(code, 0);
        }
    }
}

fn device(context: usize) -> MappedMutexGuard<'static, Device> {
    MutexGuard::map(DEVICES.lock(), |all| all.get_mut(&context).unwrap())
}

impl Device {
    /// Panics, and so aborts the test, if a queue could overflow.
    fn post(&mut self, pair: &ibv_qp, sends: impl Iterator<Item = u64>, receives: usize) {
        let queue = self.queues.entry(pair.send_cq as usize).or_default();
        queue.pair = std::ptr::from_ref(pair) as usize;
        queue.sends.extend(sends);
        queue.receives += receives;
        queue.most_sends = queue.most_sends.max(queue.sends.len());
        assert!(queue.sends.len().max(queue.receives) <= self.depth);
        assert!(queue.sends.len() + queue.receives <= self.completions);
    }
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the arguments are valid, as for the real function.
    unsafe {
        let mut device = device((*pair).context as usize);
        let chain = iter::successors(first.as_ref(), |request| request.next.as_ref());
        device.post(&*pair, chain.map(|request| request.wr_id), 0);
        device.real.post_send.unwrap()(pair, first, bad)
    }
}

unsafe extern "C" fn post_recv(
    pair: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let mut device = device((*pair).context as usize);
        let chain = iter::successors(first.as_ref(), |request| request.next.as_ref());
        device.post(&*pair, iter::empty(), chain.count());
        device.real.post_recv.unwrap()(pair, first, bad)
    }
}

unsafe extern "C" fn poll_cq(completions: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: as in `post_send`.
    let mut device = device(unsafe { (*completions).context } as usize);
    let real = device.real.poll_cq.unwrap();
    let queue = device.queues.get_mut(&(completions as usize)).unwrap();
    let mut entry = ibv_wc::default();
    // SAFETY: the queue is alive, and there is room for one entry.
    while unsafe { real(completions, 1, &mut entry) } == 1 {
        queue.ready.push_back(entry);
    }
    let is_send = |entry: &ibv_wc| queue.sends.contains(&entry.wr_id);
    queue.ready.make_contiguous().sort_by_key(is_send);
    let count = queue.ready.len().min(room as usize);
    for (index, entry) in queue.ready.drain(..count).enumerate() {
        match queue.sends.iter().position(|&id| id == entry.wr_id) {
            Some(last) => drop(queue.sends.drain(..=last)),
            None => queue.receives -= 1,
        }
        // SAFETY: the caller has room for this many.
        unsafe { out.add(index).write(entry) };
    }
    count as c_int
}
