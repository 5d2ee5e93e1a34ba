//! Taking completions, and frames from any path.

use zerocopy::FromBytes;

use super::RdmaLink;
use super::jobs::Work;
use super::memory::Status;
use super::queue::Arrival;
use super::rail::Talk;
use super::transmit::NO_NUMBER;
use super::window::Immediate;
use crate::frame::{Header, Kind};
use crate::link::Sink;
use crate::{Error, Result};

fn notice_frame(notice: u32) -> Header {
    Header::new(Kind::Notice, notice.into(), 0, 0)
}

fn deliver(frame: &[u8], heard: &mut Vec<Talk>, sink: &mut dyn Sink) -> Result<()> {
    let (header, body) = Header::split(frame)?;
    match header.kind()? {
        Kind::Rail if body.is_empty() => {}
        Kind::Rail => heard.push(
            postcard::from_bytes(body).map_err(|_| Error::Protocol("a rail offer is malformed"))?,
        ),
        _ => sink.frame(&header, body)?,
    }
    Ok(())
}

impl RdmaLink {
    pub(super) fn poll_rail(&mut self, index: usize, sink: &mut dyn Sink) -> Result<bool> {
        let Some(queue) = &mut self.rails[index].queue else {
            return Ok(false);
        };
        let (mut delivered, mut status, mut probes) = (Ok(()), None, 0);
        let polled = queue.poll(|arrival| match arrival {
            Arrival::Received(immediate, bytes) => {
                self.heard = true;
                if delivered.is_ok() && self.window.accept_immediate(immediate) {
                    delivered = match immediate {
                        Immediate::Notice { notice, .. } => sink.frame(&notice_frame(notice), &[]),
                        _ => deliver(bytes, &mut self.to_hear, sink),
                    };
                }
            }
            Arrival::Completed(Work::Probe, bytes) => {
                status = Status::read_from_prefix(bytes)
                    .ok()
                    .map(|(status, _)| status);
                probes += 1;
            }
            Arrival::Completed(work, &[a, b, c, d, ..]) => {
                if let Work::Chunk { job, .. } = work
                    && let job = self.jobs.get(job)
                    && let (Some(number), Some(notice)) = (job.notice_number, job.transfer.notice)
                    && self.window.holds(number)
                {
                    // The bytes have landed, but the peer may lose the rail before it polls.
                    self.outbox
                        .put(self.window.place(number), &notice_frame(notice), [&[], &[]]);
                }
                self.jobs.complete(work, u32::from_ne_bytes([a, b, c, d]));
            }
        });
        self.rails[index].probes_returned(probes);
        if let Err(trouble) = &polled {
            self.retire_rail(index, trouble);
        }
        if let Some(status) = status {
            self.absorb(status);
        }
        delivered.map(|()| polled.unwrap_or(true))
    }

    pub(super) fn take_from_socket(
        &mut self,
        header: &Header,
        body: &[u8],
        sink: &mut dyn Sink,
    ) -> Result<()> {
        if header.kind()? == Kind::Tunnel {
            self.window.acknowledge(header.offset());
            if header.id() != NO_NUMBER && self.window.accept(header.id()) {
                deliver(body, &mut self.to_hear, sink)?;
            }
        } else if let Ok(status) = Status::read_from_bytes(body) {
            self.absorb(status);
        }
        Ok(())
    }
}
