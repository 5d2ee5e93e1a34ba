//! Device memory that every rank shows to the kernels of all the others.

use tensor_transport::Gpu;
use tensor_transport::communicator::{Access, Exposed, Span, Window};

use super::{Executor, tag};
use crate::Result;

pub(crate) struct SharedSpans {
    /// For each span, the other ranks' in their order. One has no mapping if this GPU cannot address it.
    pub windows: Vec<Window>,
    leases: Vec<Exposed>,
}

impl Executor {
    /// Every rank gives the same number of spans. Their lengths are for the caller to check.
    ///
    /// # Safety
    /// The spans outlast the result, and this rank writes no byte while another reads it.
    pub async unsafe fn share(&self, gpu: &Gpu, spans: &[Span]) -> Result<SharedSpans> {
        let (communicator, topology) = (&self.communicator, &self.topology);
        topology
            .others()
            .for_each(|other| communicator.connect(other));
        let (mut leases, mut windows) = (Vec::new(), Vec::new());
        for span in spans {
            for to in topology.others() {
                // SAFETY: passed on to the caller.
                let lease =
                    unsafe { communicator.expose(to, tag::SHARED, span.clone(), Access::Read) };
                leases.push(lease.await?);
            }
            for from in (0..topology.size).filter(|&it| it != topology.rank) {
                let mut window = communicator.attach(from, tag::SHARED).await?;
                window.map_for_device(gpu.as_device());
                windows.push(window);
            }
        }
        Ok(SharedSpans { windows, leases })
    }
}

impl SharedSpans {
    /// Waits until the others have done so too. It fails if a lease has ended while it was read.
    pub async fn release(mut self) -> Result<()> {
        self.windows.into_iter().try_for_each(Window::release)?;
        for lease in &mut self.leases {
            lease.await?;
        }
        Ok(())
    }
}
