//! What a device reports about a finished request.

use std::fmt;

use crate::raw;

/// One entry of a completion queue. Make an array of defaults once, and poll into it.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct WorkCompletion(raw::ibv_wc);

impl WorkCompletion {
    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of the local queue pair that the request was posted on.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    /// How the request ended. A failure does not say what kind of request it was, so put that in
    /// the id.
    ///
    /// # Errors
    /// The request's status, if that is not success. Its queue pair is then in the error state.
    #[inline]
    pub fn result(&self) -> Result<Completed, CompletionError> {
        let entry = &self.0;
        if entry.status != raw::IBV_WC_SUCCESS {
            return Err(CompletionError {
                code: entry.status,
                vendor_code: entry.vendor_err,
            });
        }
        // SAFETY: both fields of the union are a `u32`.
        let immediate = u32::from_be(unsafe { entry.__bindgen_anon_1.imm_data });
        Ok(Completed {
            opcode: match entry.opcode {
                raw::IBV_WC_SEND => Opcode::Send,
                raw::IBV_WC_RDMA_WRITE => Opcode::Write,
                raw::IBV_WC_RDMA_READ => Opcode::Read,
                raw::IBV_WC_RECV => Opcode::Receive,
                raw::IBV_WC_RECV_RDMA_WITH_IMM => Opcode::WriteArrived,
                _ => Opcode::Other,
            },
            byte_len: entry.byte_len,
            immediate: (entry.wc_flags & raw::IBV_WC_WITH_IMM != 0).then_some(immediate),
        })
    }
}

impl fmt::Debug for WorkCompletion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkCompletion")
            .field("id", &self.id())
            .field("qp_number", &self.qp_number())
            .field("result", &self.result())
            .finish()
    }
}

/// A request that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completed {
    /// What was done.
    pub opcode: Opcode,
    /// How many bytes arrived. It means nothing for a send or a WRITE.
    pub byte_len: u32,
    /// The sender's immediate value, in host byte order.
    pub immediate: Option<u32>,
}

/// The kind of request that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Opcode {
    /// A send.
    Send,
    /// A WRITE.
    Write,
    /// A READ.
    Read,
    /// A receive that a peer's send filled.
    Receive,
    /// A receive that a peer's WRITE with immediate used up. Its own buffer is untouched.
    WriteArrived,
    /// A request that was not posted through this crate.
    Other,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CompletionStatus {
    /// The queue pair was already in the error state.
    #[error("the request was flushed, as its queue pair had failed or been closed")]
    Flushed,
    /// A message was longer than its receive or the port's limit.
    #[error("the message is longer than the receive buffer or the port's limit")]
    LocalLength,
    /// A segment was outside its region, or the region lacks a right.
    #[error("a local segment is not registered for this use in the queue pair's domain")]
    LocalProtection,
    /// The peer's device would not take the request.
    #[error(
        "the peer refused the request; its receive may be too short, or its queue pair may not allow it"
    )]
    RemoteInvalidRequest,
    /// The remote key, range or rights were wrong.
    #[error("the peer's memory is not registered for this use under that key")]
    RemoteAccess,
    /// The peer's device failed to carry out the request.
    #[error("the peer's device could not carry out the request")]
    RemoteOperation,
    /// The peer never acknowledged.
    #[error("the peer did not answer; it may have died, or the network may be down")]
    RetriesExceeded,
    /// The peer had no receive posted.
    #[error("the peer had no receive posted")]
    ReceiverNotReady,
    /// Any other status.
    #[error("the device reported an error")]
    Other,
}

/// A request that failed. Its queue pair is now in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} (status {code}, vendor code {vendor_code:#x})", self.status())]
pub struct CompletionError {
    code: raw::ibv_wc_status,
    vendor_code: u32,
}

impl CompletionError {
    /// Why the request failed.
    pub fn status(&self) -> CompletionStatus {
        match self.code {
            raw::IBV_WC_WR_FLUSH_ERR => CompletionStatus::Flushed,
            raw::IBV_WC_LOC_LEN_ERR => CompletionStatus::LocalLength,
            raw::IBV_WC_LOC_PROT_ERR => CompletionStatus::LocalProtection,
            raw::IBV_WC_REM_INV_REQ_ERR => CompletionStatus::RemoteInvalidRequest,
            raw::IBV_WC_REM_ACCESS_ERR => CompletionStatus::RemoteAccess,
            raw::IBV_WC_REM_OP_ERR => CompletionStatus::RemoteOperation,
            raw::IBV_WC_RETRY_EXC_ERR => CompletionStatus::RetriesExceeded,
            raw::IBV_WC_RNR_RETRY_EXC_ERR => CompletionStatus::ReceiverNotReady,
            _ => CompletionStatus::Other,
        }
    }

    /// Whether this only follows from an earlier failure, which is the one to report.
    pub fn is_flush(&self) -> bool {
        self.status() == CompletionStatus::Flushed
    }

    /// The device's own error code.
    pub fn vendor_code(&self) -> u32 {
        self.vendor_code
    }
}
