//! The calls in which ranks give or get different parts.

use tensor_transport::{Element, ErrorKind};
use zerocopy::IntoBytes;

use crate::collective::{Call, Division, Spread, expect_len, reduction_of};
use crate::{Error, Group, Parts, ReduceOp, Result};

impl Group {
    /// Like [`all_reduce`](Self::all_reduce), with the same bits, but only `root` gets the result.
    /// The others' values stay as they are.
    ///
    /// # Errors
    /// As `all_reduce`, and [`Error::NoSuchRank`].
    pub fn reduce<T: Element>(&self, values: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        let call = Call::spread(Spread::Reduce, T::DTYPE, values.len())
            .with_op(op)
            .with_root(root);
        let reduction = self.accept(
            call,
            self.peer(root).and_then(|_| reduction_of(T::DTYPE, op)),
        )?;
        self.perform(call, async |channel, space| {
            space
                .reduce(channel, call, values.as_mut_bytes(), reduction, root)
                .await
        })
    }

    /// Combines every rank's `all`, with the bits of [`all_reduce`](Self::all_reduce), and gives each
    /// rank its part of the result in `own`.
    ///
    /// # Errors
    /// As `all_reduce`, and [`Error::Length`].
    pub fn reduce_scatter<T: Element>(
        &self,
        all: &[T],
        own: &mut [T],
        parts: Parts<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let (call, parts) =
            self.divide::<T>(Spread::ReduceScatter, parts, own.len(), Some(all.len()))?;
        let (call, start) = (call.with_op(op), parts.of(self.rank()).start);
        let reduction = self.accept(call, reduction_of(T::DTYPE, op))?;
        self.perform(call, async |channel, space| {
            space
                .reduce_scatter(
                    channel,
                    call,
                    all.as_bytes(),
                    own.as_mut_bytes(),
                    start,
                    reduction,
                )
                .await
        })
    }

    /// Puts every rank's `own` into its part of every rank's `all`.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::Length`].
    pub fn all_gather<T: Element>(&self, own: &[T], all: &mut [T], parts: Parts<'_>) -> Result<()> {
        let (call, parts) =
            self.divide::<T>(Spread::AllGather, parts, own.len(), Some(all.len()))?;
        self.perform(call, async |channel, space| {
            space
                .gather(
                    channel,
                    call,
                    own.as_bytes(),
                    all.as_mut_bytes(),
                    &parts,
                    None,
                )
                .await
        })
    }

    /// Like [`all_gather`](Self::all_gather), to `root` alone. The others' `all` is not used.
    ///
    /// # Errors
    /// As `all_gather`, and [`Error::NoSuchRank`].
    pub fn gather<T: Element>(
        &self,
        own: &[T],
        all: &mut [T],
        parts: Parts<'_>,
        root: usize,
    ) -> Result<()> {
        let (call, parts) = self.divide::<T>(
            Spread::Gather,
            parts,
            own.len(),
            (self.rank() == root).then_some(all.len()),
        )?;
        let call = self.accept(call, self.peer(root).map(|_| call.with_root(root)))?;
        self.perform(call, async |channel, space| {
            space
                .gather(
                    channel,
                    call,
                    own.as_bytes(),
                    all.as_mut_bytes(),
                    &parts,
                    Some(root),
                )
                .await
        })
    }

    /// Gives each rank its part of `root`'s `all`, in `own`. The others' `all` is not used.
    ///
    /// # Errors
    /// As [`gather`](Self::gather).
    pub fn scatter<T: Element>(
        &self,
        all: &[T],
        own: &mut [T],
        parts: Parts<'_>,
        root: usize,
    ) -> Result<()> {
        let all = (self.rank() == root).then_some(all);
        let (call, parts) =
            self.divide::<T>(Spread::Scatter, parts, own.len(), all.map(<[T]>::len))?;
        let call = self.accept(call, self.peer(root).map(|_| call.with_root(root)))?;
        let all = all.unwrap_or_default().as_bytes();
        self.perform(call, async |channel, space| {
            space
                .scatter(channel, call, all, own.as_mut_bytes(), &parts, root)
                .await
        })
    }

    /// Gives each rank its part of `send`, and fills each rank's part of `receive` with what that
    /// rank has for this one.
    ///
    /// # Errors
    /// As [`all_gather`](Self::all_gather), and [`Error::PartsDiffer`].
    pub fn all_to_all<T: Element>(
        &self,
        send: &[T],
        send_parts: Parts<'_>,
        receive: &mut [T],
        receive_parts: Parts<'_>,
    ) -> Result<()> {
        let (call, element) = (Call::all_to_all(T::DTYPE), size_of::<T>());
        let divide = |what, parts, len: usize| {
            let parts = Division::new(parts, len / self.size(), element, self.size())?;
            expect_len(what, len, parts.len() / element).map(|()| parts)
        };
        let sent = self.accept(call, divide("the buffer to send", send_parts, send.len()))?;
        let expected = self.accept(
            call,
            divide("the buffer to receive into", receive_parts, receive.len()),
        )?;
        self.perform(call, async |channel, space| {
            space
                .all_to_all(
                    channel,
                    call,
                    (send.as_bytes(), &sent),
                    (receive.as_mut_bytes(), &expected),
                    element,
                )
                .await
        })
    }

    /// Checks `parts` against the lengths of this rank's part and, where it has that, of the whole.
    fn divide<T: Element>(
        &self,
        kind: Spread,
        parts: Parts<'_>,
        own: usize,
        all: Option<usize>,
    ) -> Result<(Call, Division)> {
        let element = size_of::<T>();
        let checked = Division::new(parts, own, element, self.size()).and_then(|parts| {
            let count = parts.len() / element;
            expect_len(
                "this rank's part",
                own,
                parts.of(self.rank()).len() / element,
            )?;
            expect_len("the whole", all.unwrap_or(count), count)?;
            Ok((
                Call::spread(kind, T::DTYPE, count).with_parts(parts.fingerprint()),
                parts,
            ))
        });
        self.accept(Call::spread(kind, T::DTYPE, 0), checked)
    }

    /// Arguments may be wrong on this rank alone, so their error ends the group for every rank.
    fn accept<T>(&self, call: Call, checked: Result<T>) -> Result<T> {
        checked.map_err(|error| {
            let abort = Error::Transport(ErrorKind::Aborted(error.to_string().into()).into());
            match self.perform(call, async |_, _| Err(abort)) {
                Err(Error::Busy) => Error::Busy,
                _ => error,
            }
        })
    }
}
