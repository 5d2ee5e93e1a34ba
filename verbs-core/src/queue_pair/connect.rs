//! Connecting queue pairs by hand, without rdma_cm.

use std::hash::{BuildHasher, RandomState};

use super::QueuePair;
use crate::error::at_most;
use crate::{AccessFlags, Error, Gid, Mtu, Result, raw};

const PSN_MASK: u32 = (1 << 24) - 1;

/// What one end of a connection must tell the other, by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePairAddress {
    /// The port's LID; 0 on Ethernet.
    pub lid: u16,
    /// One of the port's GIDs.
    pub gid: Gid,
    /// The queue pair's number.
    pub qp_number: u32,
    /// The 24-bit sequence number of the first packet that this end sends.
    pub psn: u32,
    /// The port's active MTU.
    pub mtu: Mtu,
}

/// Everything that takes a queue pair from `Init` to `ReadyToSend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectParams {
    /// The local port.
    pub port: u8,
    /// The slot of the local GID. `None` routes by LID alone, which only InfiniBand can do.
    pub gid_index: Option<u8>,
    /// The address that the peer was given.
    pub local: QueuePairAddress,
    /// The address that the peer gave. The connection uses the smaller of the two MTUs.
    pub remote: QueuePairAddress,
    /// The InfiniBand service level. The default is 0.
    pub service_level: u8,
    /// The traffic class, which on RoCE v2 is the IP type of service. The default is 0.
    pub traffic_class: u8,
    /// The most routers to cross. The default is 64.
    pub hop_limit: u8,
    /// The most READs in flight, which must not exceed the peer's `incoming_reads`. The default is 1.
    pub outgoing_reads: u8,
    /// The most READs served at once. The default is 1.
    pub incoming_reads: u8,
    /// A packet is sent again after 4.096 µs × 2^this, or never if 0. The default, 14, is 67 ms.
    pub ack_timeout: u8,
    /// How often to send again before failing. The default is 6, as Soft-RoCE takes 7 as forever.
    pub retry_count: u8,
    /// How often to try again when the peer has no receive posted; 7 is forever. The default is 6.
    pub rnr_retry_count: u8,
    /// The code for how long the peer waits between those tries. The default, 12, is 0.64 ms.
    pub min_rnr_timer: u8,
}

impl ConnectParams {
    /// The default parameters between two addresses.
    pub fn new(
        port: u8,
        gid_index: Option<u8>,
        local: QueuePairAddress,
        remote: QueuePairAddress,
    ) -> Self {
        Self {
            port,
            gid_index,
            local,
            remote,
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            outgoing_reads: 1,
            incoming_reads: 1,
            ack_timeout: 14,
            retry_count: 6,
            rnr_retry_count: 6,
            min_rnr_timer: 12,
        }
    }

    fn path(&self) -> raw::ibv_ah_attr {
        raw::ibv_ah_attr {
            grh: raw::ibv_global_route {
                dgid: raw::ibv_gid {
                    raw: self.remote.gid.to_bytes(),
                },
                flow_label: 0,
                sgid_index: self.gid_index.unwrap_or(0),
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
            },
            dlid: self.remote.lid,
            sl: self.service_level,
            is_global: self.gid_index.is_some().into(),
            port_num: self.port,
            ..Default::default()
        }
    }
}

impl QueuePair {
    /// Makes an address for this queue pair. Each call picks a new random sequence number, so that
    /// stray packets of an earlier connection are not taken for this one's.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if that slot of the GID table is empty, and [`Error::Call`] if
    /// there is no such port.
    pub fn new_address(&self, port: u8, gid_index: u8) -> Result<QueuePairAddress> {
        let context = self.domain.context();
        let attributes = context.port(port)?;
        let entry = context.gid(port, gid_index.into())?;
        let entry = entry.ok_or(Error::InvalidArgument(
            "that slot of the GID table is empty",
        ))?;
        Ok(QueuePairAddress {
            lid: attributes.lid,
            gid: entry.gid,
            qp_number: self.number(),
            psn: RandomState::new().hash_one(self.number()) as u32 & PSN_MASK,
            mtu: attributes.active_mtu,
        })
    }

    /// Binds the queue pair to a port and partition. A peer's READ or WRITE needs the right both in
    /// `remote_access` and on the region. Post receives next, before the peer can send.
    ///
    /// # Errors
    /// [`Error::Transition`] if the queue pair is past `Init`, or the port or the partition does
    /// not exist.
    pub fn move_to_init(
        &self,
        port: u8,
        pkey_index: u16,
        remote_access: AccessFlags,
    ) -> Result<()> {
        let attr = raw::ibv_qp_attr {
            qp_state: raw::IBV_QPS_INIT,
            port_num: port,
            pkey_index,
            qp_access_flags: (remote_access
                & (AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE))
                .bits(),
            ..Default::default()
        };
        let mask = raw::IBV_QP_STATE
            | raw::IBV_QP_PORT
            | raw::IBV_QP_PKEY_INDEX
            | raw::IBV_QP_ACCESS_FLAGS;
        self.modify(attr, mask)
    }

    /// Goes from `Init` to `ReadyToReceive`. On RoCE this may block while the peer's link-layer
    /// address is looked up.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for more incoming READs than the device allows. [`Error::Transition`]
    /// if the queue pair is in another state, or there is no path to the peer.
    pub fn move_to_ready_to_receive(&self, params: &ConnectParams) -> Result<()> {
        let limit = self.domain.context().attributes()?.max_incoming_reads;
        at_most("incoming_reads", params.incoming_reads.into(), limit.into())?;
        let attr = raw::ibv_qp_attr {
            qp_state: raw::IBV_QPS_RTR,
            ah_attr: params.path(),
            path_mtu: params.local.mtu.min(params.remote.mtu).to_raw(),
            dest_qp_num: params.remote.qp_number,
            rq_psn: params.remote.psn & PSN_MASK,
            max_dest_rd_atomic: params.incoming_reads,
            min_rnr_timer: params.min_rnr_timer,
            ..Default::default()
        };
        let mask = raw::IBV_QP_STATE
            | raw::IBV_QP_AV
            | raw::IBV_QP_PATH_MTU
            | raw::IBV_QP_DEST_QPN
            | raw::IBV_QP_RQ_PSN
            | raw::IBV_QP_MAX_DEST_RD_ATOMIC
            | raw::IBV_QP_MIN_RNR_TIMER;
        self.modify(attr, mask)
    }

    /// Goes from `ReadyToReceive` to `ReadyToSend`.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for more outgoing READs than the device allows, or over 7 retries.
    /// [`Error::Transition`] if the queue pair is in another state.
    pub fn move_to_ready_to_send(&self, params: &ConnectParams) -> Result<()> {
        let limit = self.domain.context().attributes()?.max_outgoing_reads;
        at_most("outgoing_reads", params.outgoing_reads.into(), limit.into())?;
        at_most("retry_count", params.retry_count.into(), 7)?;
        at_most("rnr_retry_count", params.rnr_retry_count.into(), 7)?;
        let attr = raw::ibv_qp_attr {
            qp_state: raw::IBV_QPS_RTS,
            sq_psn: params.local.psn & PSN_MASK,
            max_rd_atomic: params.outgoing_reads,
            timeout: params.ack_timeout,
            retry_cnt: params.retry_count,
            rnr_retry: params.rnr_retry_count,
            ..Default::default()
        };
        let mask = raw::IBV_QP_STATE
            | raw::IBV_QP_SQ_PSN
            | raw::IBV_QP_MAX_QP_RD_ATOMIC
            | raw::IBV_QP_TIMEOUT
            | raw::IBV_QP_RETRY_CNT
            | raw::IBV_QP_RNR_RETRY;
        self.modify(attr, mask)
    }

    /// Goes from `Init` to `ReadyToSend`. Send nothing until the peer has done the same.
    ///
    /// # Errors
    /// As [`move_to_ready_to_receive`](Self::move_to_ready_to_receive) and
    /// [`move_to_ready_to_send`](Self::move_to_ready_to_send).
    pub fn connect(&self, params: &ConnectParams) -> Result<()> {
        self.move_to_ready_to_receive(params)?;
        self.move_to_ready_to_send(params)
    }
}
