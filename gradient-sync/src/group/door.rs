//! What a group asks of whatever lets newcomers find it.

use tensor_transport::Peer;

/// A rank's part in that.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Duty {
    pub is_first_on_host: bool,
    pub is_first: bool,
}

pub(crate) trait Door: Send + Sync {
    fn assign(&self, duty: Duty);

    /// The processes that have knocked here, and still wait. An unspecified IP address stands for
    /// this host.
    fn waiting(&self) -> Vec<Peer>;
}
