//! What the device has been asked to do.

use std::ops::Sub;

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// Totals over every queue pair of the process. Subtract an earlier value from a later one.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(C)]
        pub struct Counts {
            $($(#[$doc])* pub $name: u64,)+
        }

        impl Sub for Counts {
            type Output = Self;

            fn sub(self, earlier: Self) -> Self {
                Self { $($name: self.$name - earlier.$name,)+ }
            }
        }
    };
}

counts! {
    /// Calls of `ibv_post_send`.
    doorbells,
    /// Requests in those calls.
    requests,
    /// Requests that carried their bytes inline.
    inline,
    /// Requests that asked for a completion.
    signalled,
    /// Bytes in SENDs.
    sent_bytes,
    /// Bytes in READs.
    read_bytes,
    /// Bytes in WRITEs.
    written_bytes,
    /// Memory registrations.
    registrations,
    /// Registrations that allow relaxed ordering.
    relaxed_registrations,
    /// Queue pairs that became ready to send.
    connections,
    /// The sum of the numbers of READs that those may have on the wire at once.
    read_depths,
}
