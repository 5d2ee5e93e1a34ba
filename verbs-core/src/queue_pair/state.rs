//! Reading and changing a queue pair's state.

use std::ffi::c_int;

use super::QueuePair;
use crate::error::returned_errno;
use crate::{Error, Gid, Result, raw};

/// Where a queue pair is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueuePairState {
    /// New. Nothing can be posted.
    Reset,
    /// Bound to a port. Receives can be posted.
    Init,
    /// Connected, and serving the peer's requests.
    ReadyToReceive,
    /// Connected. Everything can be posted.
    ReadyToSend,
    /// Failed or closed. Requests complete as flushed.
    Error,
    /// Any other state, or one that could not be read.
    Other,
}

impl QueuePairState {
    fn from_raw(state: raw::ibv_qp_state) -> Self {
        match state {
            raw::IBV_QPS_RESET => Self::Reset,
            raw::IBV_QPS_INIT => Self::Init,
            raw::IBV_QPS_RTR => Self::ReadyToReceive,
            raw::IBV_QPS_RTS => Self::ReadyToSend,
            raw::IBV_QPS_ERR => Self::Error,
            _ => Self::Other,
        }
    }
}

impl QueuePair {
    /// Asks the device for the current state.
    ///
    /// # Errors
    /// [`Error::Call`] if the device does not answer.
    pub fn state(&self) -> Result<QueuePairState> {
        let (mut attr, mut init_attr) = Default::default();
        let query = self.domain.context().functions().ibv_query_qp;
        let mask = raw::IBV_QP_STATE as c_int;
        // SAFETY: the queue pair is alive and both outputs are writable.
        returned_errno(unsafe { query(self.as_raw(), &mut attr, mask, &mut init_attr) })
            .map_err(|cause| Error::call("ibv_query_qp", cause))?;
        Ok(QueuePairState::from_raw(attr.qp_state))
    }

    /// Ends the connection. Every outstanding request then completes, most of them as flushed.
    ///
    /// # Errors
    /// [`Error::Transition`] if the device refuses.
    pub fn move_to_error(&self) -> Result<()> {
        let attr = raw::ibv_qp_attr {
            qp_state: raw::IBV_QPS_ERR,
            ..Default::default()
        };
        self.modify(attr, raw::IBV_QP_STATE)
    }

    /// Applies the attributes that `mask` selects, such as those from `rdma_init_qp_attr`.
    ///
    /// # Errors
    /// [`Error::Transition`] if the device refuses the attributes, or the change of state.
    pub fn modify(&self, mut attr: raw::ibv_qp_attr, mask: raw::ibv_qp_attr_mask) -> Result<()> {
        let modify = self.domain.context().functions().ibv_modify_qp;
        // SAFETY: the queue pair is alive, and `attr` holds no pointers.
        let code = unsafe { modify(self.as_raw(), &mut attr, mask as c_int) };
        returned_errno(code).map_err(|cause| {
            let names_gid = mask & raw::IBV_QP_AV != 0 && attr.ah_attr.is_global != 0;
            Error::Transition {
                qp_number: self.number(),
                from: self.state().unwrap_or(QueuePairState::Other),
                to: QueuePairState::from_raw(attr.qp_state),
                remote_gid: names_gid.then(|| Gid::from_raw(attr.ah_attr.grh.dgid)),
                cause,
            }
        })
    }
}
