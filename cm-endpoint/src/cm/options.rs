//! What each side asks of a connection.

use verbs_core::{QueuePair, raw};

use super::error::{CmError, PRIVATE_DATA_LIMIT, Result};

/// How many READs a connection allows at once, from this side's point of view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadDepths {
    /// READs that this side may have in flight. With 0, a READ never completes.
    pub outgoing: u8,
    /// READs that this side serves.
    pub incoming: u8,
}

impl ReadDepths {
    /// 255 is not a count: it tells librdmacm to pick.
    pub(super) const MOST: Self = Self {
        outgoing: 254,
        incoming: 254,
    };

    pub(super) fn within(self, limit: Self) -> Self {
        Self {
            outgoing: self.outgoing.min(limit.outgoing),
            incoming: self.incoming.min(limit.incoming),
        }
    }
}

/// One side's parameters for a connection.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConnectOptions<'a> {
    /// Up to [`PRIVATE_DATA_LIMIT`] bytes for the peer. They arrive padded with zeros, so they must
    /// carry their own length.
    pub private_data: &'a [u8],
    /// Upper bounds, which the device and the peer may lower. The default is all that they allow.
    pub read_depths: ReadDepths,
    /// How often either side sends a packet again before failing; only the dialling side's value
    /// counts. The default and the most is 6, since Soft-RoCE takes 7 as forever.
    pub retry_count: u8,
    /// How often the peer tries again when this side has no receive posted, 655 ms apart. The
    /// default is 6, and 7 or more is forever.
    pub rnr_retry_count: u8,
}

impl<'a> ConnectOptions<'a> {
    /// The defaults, with this private data.
    pub fn new(private_data: &'a [u8]) -> Self {
        Self {
            private_data,
            read_depths: ReadDepths::MOST,
            retry_count: 6,
            rnr_retry_count: 6,
        }
    }

    /// The depths to offer: what was asked for, within what the device and the peer allow.
    pub(super) fn depths_for(
        &self,
        queue_pair: &QueuePair,
        peer: ReadDepths,
    ) -> Result<ReadDepths> {
        let limits = queue_pair.protection_domain().context().attributes()?;
        let device = ReadDepths {
            outgoing: limits.max_outgoing_reads,
            incoming: limits.max_incoming_reads,
        };
        Ok(self
            .read_depths
            .within(device)
            .within(peer)
            .within(ReadDepths::MOST))
    }

    /// The result points into `self.private_data`.
    pub(super) fn to_raw(self, qp_number: u32, depths: ReadDepths) -> Result<raw::rdma_conn_param> {
        Ok(raw::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: private_data_len(self.private_data)?,
            responder_resources: depths.incoming,
            initiator_depth: depths.outgoing,
            flow_control: 1,
            retry_count: self.retry_count.min(6),
            rnr_retry_count: self.rnr_retry_count.min(7),
            srq: 0,
            qp_num: qp_number,
        })
    }
}

pub(super) fn private_data_len(data: &[u8]) -> Result<u8> {
    match data.len() {
        len @ ..=PRIVATE_DATA_LIMIT => Ok(len as u8),
        len => Err(CmError::PrivateDataTooLong(len)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_peer_is_never_retried_forever() {
        let mut options = ConnectOptions::new(&[]);
        options.retry_count = 7;
        assert_eq!(options.to_raw(1, ReadDepths::MOST).unwrap().retry_count, 6);
    }

    #[test]
    fn private_data_is_refused_rather_than_cut_short() {
        assert_eq!(private_data_len(&[0; 56]).unwrap(), 56);
        for len in [57, 256] {
            let error = private_data_len(&vec![0; len]).unwrap_err();
            assert!(matches!(error, CmError::PrivateDataTooLong(n) if n == len));
        }
    }
}
