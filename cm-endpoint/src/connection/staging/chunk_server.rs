//! The owner's part in a read of device memory that the holder cannot reach.

use mr_registry::Buffer;
use mr_registry::device::{CopyKind, CopyRange};
use slab::Slab;
use zerocopy::FromBytes;

use super::copies::DeviceCopies;
use super::{CHUNK, DEVICE_CHUNK, chunk_of};
use crate::connection::state::ProtocolState;
use crate::frame::{Header, Kind, NO_BODY};
use crate::lease::Lender;
use crate::link::Transport;
use crate::piece::Requested;
use crate::{Error, Piece, Result, Rights, Span};

/// The link may fail to pass the pool only for now: its socket is full, say, or one slab is refused.
/// Each try that fails costs a copy and a round trip.
const CHUNKS_BETWEEN_TRIES: usize = 64;

/// Copies each chunk that the holder asks for to pinned memory or to the device's pool, and lends that.
#[derive(Default)]
pub(in crate::connection) struct ChunkServer {
    // Dropped first, so that no copy outlives its buffer.
    copies: DeviceCopies,
    /// Each with the `Stage` frame that asked for it.
    bounces: Slab<(Header, Buffer)>,
    /// So many more go by the host, since the link has failed to pass the device's pool to the peer.
    chunks_before_pool: usize,
}

impl ChunkServer {
    pub fn is_copying(&self) -> bool {
        !self.copies.is_empty()
    }

    /// As [`DeviceCopies::wait`].
    pub fn await_copies(&self, lease: Option<u64>) {
        self.copies.wait(lease);
    }

    /// Takes a `Stage` or `StageOnDevice` frame.
    pub fn stage(
        &mut self,
        state: &mut ProtocolState,
        request: &Header,
        body: &[u8],
    ) -> Result<()> {
        let wanted = Requested::ref_from_bytes(body)
            .map_err(|_| Error::Protocol("a request for a chunk is malformed"))?;
        let (piece, lease) = (Piece::from(wanted), request.id());
        let Some(entry) = state.leases.live(lease) else {
            state.backlog.signal(Kind::Staged, request.offset());
            return Ok(());
        };
        let is_for_device = request.kind()? == Kind::StageOnDevice;
        let limit = if is_for_device { DEVICE_CHUNK } else { CHUNK };
        let source = chunk_of(&entry.span, piece.local, piece.len, limit)?;
        let device = source.device().expect("a chunk is on a device");
        let scratch =
            (is_for_device && self.chunks_before_pool == 0).then(|| device.scratch(source.len()));
        if is_for_device {
            self.chunks_before_pool = self.chunks_before_pool.saturating_sub(1);
        }
        let (kind, mut bounce) = match scratch {
            Some(Ok(scratch)) => {
                state.stats.moved_bytes += piece.len;
                (CopyKind::DeviceToDevice, scratch)
            }
            refused => {
                if let Some(Err(error)) = refused {
                    tracing::debug!(%error, "staging a chunk on the host");
                }
                state.stats.count_staged(piece.len);
                (CopyKind::DeviceToHost, device.staging(source.len())?)
            }
        };
        let range = CopyRange {
            from: source.as_ptr(),
            to: bounce.as_mut_ptr(),
            len: source.len(),
        };
        let chunk = self.bounces.insert((*request, bounce));
        // SAFETY: the lease stands, and ends only after its copies. The buffer stays until then.
        unsafe { (self.copies).start(device, kind, &[range], chunk, Some(lease)) }
    }

    /// Lends the chunks that have been copied, and says whether there were any.
    pub fn advance(&mut self, state: &mut ProtocolState, link: &mut dyn Transport) -> Result<bool> {
        let mut worked = false;
        while let Some(chunk) = self.copies.take_done()? {
            let (request, bounce) = &self.bounces[chunk];
            let asker = request.offset();
            if state.leases.live(request.id()).is_some() {
                let lease = state.lend(
                    link,
                    Lender::ChunkServer(chunk),
                    Span::of(bounce),
                    Rights::Read,
                );
                if lease.is_on_device() && !lease.is_direct() {
                    self.chunks_before_pool = CHUNKS_BETWEEN_TRIES;
                }
                (state.backlog).send_lease(link, (Kind::Staged, asker, 0), &lease, &[]);
            } else {
                self.bounces.remove(chunk);
                (state.backlog).send(link, Header::new(Kind::Staged, asker, 0, 0), NO_BODY);
            }
            worked = true;
        }
        Ok(worked)
    }

    pub fn released(&mut self, chunk: usize) {
        self.bounces.remove(chunk);
    }
}
