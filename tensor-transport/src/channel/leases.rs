//! Memory lent between the members of a channel.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use cm_endpoint::{Lease, Mapping, Piece, Rights, Span};
use mr_registry::{Buffer, Pool};

use super::Channel;
use crate::engine::{Direction, Engine, Id, Kind, Memory, Op};
use crate::operation::{Finish, its_tensor, nothing};
use crate::{DType, ErrorKind, Layout, Operation, Result, Tensor};

/// Keeps a tensor's memory from being reused, and gives no access to it.
#[derive(Clone, Debug)]
pub struct Keeper(Arc<Buffer>);

impl Keeper {
    /// The first one for a tensor costs an allocation.
    pub fn of(tensor: &mut Tensor) -> Self {
        Self(tensor.storage.keeper())
    }
}

/// What a member may do with lent memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Grant {
    /// Read it.
    Read,
    /// Read it, and write it on a link where revoking stops the writes at once.
    WriteIfRevocable,
    /// Read and write it. A revoked holder may still be writing, so if the loan does not end well
    /// the tensor must be dropped unread.
    Write(Keeper),
}

/// Memory that a member holds. It is ready when the member has released it; dropping it revokes.
#[derive(Debug)]
#[must_use = "dropping a loan revokes it"]
pub struct Loan<'a> {
    released: Awaited<'a>,
    lease: Option<Lease>,
}

/// A read or write that has started. Dropping it cancels, and blocks until the memory is free.
#[derive(Debug)]
#[must_use = "dropping a transfer cancels it"]
pub struct Moving<'a>(Awaited<'a>);

#[derive(Debug)]
struct Awaited<'a> {
    channel: &'a Channel,
    rank: usize,
    operation: Operation<()>,
}

impl Awaited<'_> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.channel.status.wait_for(self.rank);
        let result = ready!(Pin::new(&mut self.operation).poll(context));
        self.channel.progress();
        Poll::Ready(Ok(result?))
    }
}

impl Loan<'_> {
    /// Whether the member may write: what [`Grant::WriteIfRevocable`] became on this link.
    pub fn is_writable(&self) -> bool {
        self.lease.is_some_and(|lease| lease.is_writable())
    }

    /// Whether the member reaches the memory with no copy by this process.
    pub fn is_direct(&self) -> bool {
        self.lease.is_some_and(|lease| lease.is_direct())
    }
}

impl Future for Loan<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().released.poll(context)
    }
}

impl Future for Moving<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().0.poll(context)
    }
}

/// A member's memory. Dropping it gives it back as failed.
#[derive(Debug)]
pub struct Borrowed<'a> {
    channel: &'a Channel,
    rank: usize,
    window: Id,
    lease: Lease,
    mapping: Option<Mapping>,
    succeeded: bool,
}

impl Channel {
    /// Lends `span` to a member, who gets it from [`borrow`](Self::borrow) on the same lane.
    ///
    /// # Errors
    /// If the member is gone.
    ///
    /// # Safety
    /// Until the loan is ready or dropped, `span` is valid and initialised, and writable unless
    /// the grant is to read. Nothing else writes bytes that the member reads or touches bytes that
    /// it writes. With [`Grant::Write`] it lies in the keeper's tensor, which is dropped unread
    /// unless the loan ends with `Ok`.
    pub async unsafe fn lend(
        &self,
        to: usize,
        lane: u64,
        span: Span,
        grant: Grant,
    ) -> Result<Loan<'_>> {
        let (rights, keep) = match grant {
            Grant::Read => (Rights::Read, None),
            Grant::WriteIfRevocable => (Rights::ReadWriteIfRevocable, None),
            Grant::Write(Keeper(buffer)) => (Rights::ReadWrite, Some(buffer as _)),
        };
        let (mut span, mut keep, mut may_register) = (span, keep, true);
        let (call, writable) = ((self.id, self.status.calls()), rights == Rights::ReadWrite);
        let (id, lease) = loop {
            let lend = |engine: &mut Engine, via| {
                let is_slow = may_register && engine.is_slow_to_lend(via, &span, writable);
                // SAFETY: passed on to the caller. Dropping the operation's handle ends it.
                (!is_slow).then(|| unsafe {
                    engine.post_lease(via, call, lane, span.clone(), rights, keep.take())
                })
            };
            match self.once_connected(to, lend).await? {
                Some(lent) => break lent,
                None => (span, may_register) = (self.register(to, span, writable).await?, false),
            }
        };
        Ok(Loan {
            released: Awaited {
                channel: self,
                rank: to,
                operation: Operation::adopt(&self.node, id, nothing),
            },
            lease,
        })
    }

    /// So many bytes, which hold anything. If the pool has to grow, another thread grows it.
    ///
    /// # Errors
    /// If the pool cannot grow.
    pub async fn allocate(&self, pool: &Pool, len: usize) -> Result<Tensor> {
        if let Some(buffer) = pool.try_alloc(len)? {
            return Ok(Tensor::over(buffer, Layout::flat(DType::U8, len)));
        }
        let mut op = Op::new("allocate", Kind::Allocate(len), None);
        (op.channel, op.home) = (Some(self.id), Some(pool.clone()));
        Ok(Operation::start(&self.node, op, its_tensor).await?)
    }

    /// Has another thread register `span`. Dropping the future waits for that.
    async fn register(&self, to: usize, span: Span, writable: bool) -> Result<Span> {
        let memory = Memory::Borrowed(span.clone(), Layout::flat(DType::U8, span.len()));
        let mut op = Op::new("lend", Kind::Register { writable }, None).with(self.member(to));
        op.channel = Some(self.id);
        let registered: Finish<_> = |_, endings| Ok(endings[0].registered.take());
        let registered = Operation::start(&self.node, op.over(memory), registered).await?;
        Ok(registered.map_or(span, |span| *span))
    }

    /// The next memory that the member lends on this lane.
    ///
    /// # Errors
    /// If the member is gone.
    pub async fn borrow(&self, from: usize, lane: u64) -> Result<Borrowed<'_>> {
        self.until(from, |engine, member| {
            Ok(engine
                .take_lease(self.id, member, lane)?
                .map(|(window, lease)| Borrowed {
                    channel: self,
                    rank: from,
                    window,
                    lease,
                    mapping: engine.map_window(window),
                    succeeded: false,
                }))
        })
        .await
    }
}

impl<'a> Borrowed<'a> {
    /// Its length, and what it allows.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// The memory in this address space, if the link can map it.
    pub fn mapping(&self) -> Option<&Mapping> {
        self.mapping.as_ref()
    }

    /// Starts to read `pieces` into `local`.
    ///
    /// # Safety
    /// Until the result is ready or dropped, all of `local` is valid and writable, and nothing else
    /// touches those pieces.
    pub unsafe fn read(&self, local: Span, pieces: &[Piece]) -> Moving<'a> {
        self.start("read", Direction::Read, local, pieces)
    }

    /// Starts to write `pieces` of `local`. Letters posted after it is ready arrive after its bytes.
    ///
    /// # Safety
    /// Until the result is ready or dropped, all of `local` is valid, and those pieces are unchanged.
    pub unsafe fn write(&self, local: Span, pieces: &[Piece]) -> Moving<'a> {
        self.start("write", Direction::Write, local, pieces)
    }

    fn start(
        &self,
        name: &'static str,
        direction: Direction,
        local: Span,
        pieces: &[Piece],
    ) -> Moving<'a> {
        let (channel, rank, layout) = (
            self.channel,
            self.rank,
            Layout::flat(DType::U8, local.len()),
        );
        let kind = Kind::Move {
            direction,
            pieces: pieces.into(),
            notice: None,
        };
        let mut op = Op::new(name, kind, None)
            .with(channel.member(rank))
            .over(Memory::Borrowed(local, layout));
        (op.window, op.channel) = (Some(self.window), Some(channel.id));
        Moving(Awaited {
            channel,
            rank,
            operation: Operation::start(&channel.node, op, nothing),
        })
    }

    /// Whether the lease has outlasted every read of the mapping so far. Ask before trusting or
    /// passing on what was read.
    ///
    /// # Errors
    /// [`ErrorKind::LeaseEnded`] if it has not.
    pub fn check(&self) -> Result<()> {
        match &self.mapping {
            Some(mapping) if !mapping.is_live() => {
                Err(self.channel.error(self.rank, ErrorKind::LeaseEnded))
            }
            _ => Ok(()),
        }
    }

    /// Gives the memory back, once the transfers that have started are over.
    ///
    /// # Errors
    /// As [`check`](Self::check).
    pub fn release(mut self) -> Result<()> {
        self.check()?;
        self.succeeded = true;
        Ok(())
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.channel.node.driver().lock() {
            engine.close_window(self.window, self.succeeded);
        }
    }
}
