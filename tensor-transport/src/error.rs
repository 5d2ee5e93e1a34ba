//! What can go wrong, with whom, and during what.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::status::Status;
use crate::{DType, Key, Layout, Peer, Tensor};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum ErrorKind {
    /// The connection could not be made or has ended, or a setting is wrong.
    #[error(transparent)]
    Connection(#[from] cm_endpoint::Error),

    #[error(transparent)]
    Memory(Arc<mr_registry::Error>),

    #[error("cannot resolve the address: {0}; write it as HOST:PORT")]
    Resolve(Arc<io::Error>),

    #[error(
        "timed out after {0:.1?}; check that the other side makes the matching call, or raise TENSORVERBS_TIMEOUT"
    )]
    Timeout(Duration),

    #[error(
        "the work on a device that the tensor comes after was not over within {0:.1?}; check that stream, or raise TENSORVERBS_TIMEOUT"
    )]
    StreamLate(Duration),

    #[error("the fence that the tensor comes after panicked; mend its `is_passed`")]
    FencePanicked,

    #[error("it was cancelled")]
    Cancelled,

    #[error("it was interrupted")]
    Interrupted,

    #[error("aborted: {0}")]
    Aborted(Arc<str>),

    #[error("what was left of step {0} was dropped")]
    StepDropped(u64),

    #[error("this node has been closed")]
    Closed,

    #[error(
        "{source_layout} does not go into {destination}; the dtype and the number of elements must agree"
    )]
    #[non_exhaustive]
    Mismatch {
        source_layout: Box<Layout>,
        destination: Box<Layout>,
    },

    #[error("the tensor holds {actual}, not {asked}")]
    WrongType { asked: DType, actual: DType },

    #[error("{layout} takes {} bytes, not {bytes}", layout.byte_len())]
    #[non_exhaustive]
    Size { layout: Box<Layout>, bytes: usize },

    #[error(
        "{layout} with strides {strides:?} from element {first} does not lie in {stored} elements"
    )]
    #[non_exhaustive]
    Strides {
        layout: Box<Layout>,
        strides: Vec<isize>,
        first: usize,
        stored: usize,
    },

    #[cfg(feature = "ndarray")]
    #[error("{layout} is no array of {asked} dimensions; reshape it, or ask for IxDyn")]
    #[non_exhaustive]
    Dimensions { layout: Box<Layout>, asked: usize },

    #[cfg(feature = "ndarray")]
    #[error(
        "the array skips or repeats elements in memory, so it cannot be borrowed; use Node::copy_of_array"
    )]
    Gaps,

    #[error("the tensor's memory is not aligned for {0}; access it as bytes")]
    Misaligned(DType),

    #[error("the tensor is read-only; use a writable one")]
    ReadOnly,

    #[error("a peer or an arrival did not let go of the tensor in time; it is freed when they do")]
    StillInUse,

    #[error("only a shared export has grants")]
    NotShared,

    #[error("the export belongs to another node")]
    OtherNode,

    #[error("the tensor shares its buffer with another")]
    Shared,

    #[error("the tensors are not neighbouring parts of one tensor, in their order")]
    NotNeighbours,

    #[error("{what} is {value}, over the limit of {limit}")]
    #[non_exhaustive]
    Limit {
        what: &'static str,
        value: usize,
        limit: usize,
    },

    #[error(
        "the bytes arrived with checksum {arrived:08x} but left with {sent:08x}; something wrote to the source while it travelled, or the hardware is at fault"
    )]
    #[non_exhaustive]
    Checksum { sent: u32, arrived: u32 },

    #[error(
        "the lease on the memory has ended: it was released, withdrawn or cancelled, or it expired"
    )]
    LeaseEnded,

    #[error("version {version} has been superseded or withdrawn; ask for the newest")]
    #[non_exhaustive]
    Superseded { version: u64 },

    #[error("there is no {what} {name:?}")]
    #[non_exhaustive]
    NotFound { what: &'static str, name: String },

    #[error("there already is a {what} {name:?}")]
    #[non_exhaustive]
    Duplicate { what: &'static str, name: String },

    #[error(
        "the tensor cannot be mapped: that needs the shared-memory link, a publication marked mappable, and room under `ulimit -n` and `ulimit -v`; fetch it instead"
    )]
    NotMappable,

    #[error("the bytes are not a {0}")]
    Malformed(&'static str),

    /// The peer's own error, in its words.
    #[error("the peer failed: {0}")]
    Refused(Arc<str>),

    /// A version of [weights](crate::weights) could not be published or read, for this reason.
    #[error("{0}")]
    Weights(Arc<str>),

    #[error("it has left the group")]
    Left,

    /// An earlier failure, here or on another member, has ended a group.
    #[error("the group has failed, and must be made anew: {0}")]
    Poisoned(Arc<str>),
}

impl From<mr_registry::Error> for ErrorKind {
    fn from(error: mr_registry::Error) -> Self {
        Self::Memory(Arc::new(error))
    }
}

/// An [`ErrorKind`] with the operation and the peer that it concerns.
#[derive(Clone)]
pub struct Error(Box<Context>);

#[derive(Clone)]
struct Context {
    kind: ErrorKind,
    operation: Option<&'static str>,
    key: Option<Key>,
    peer: Option<Peer>,
    rank: Option<usize>,
    /// The peer's rank in the whole job.
    job_rank: Option<usize>,
    /// Said in place of the kind's own words.
    detail: Option<Arc<str>>,
    status: Option<Arc<Status>>,
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The name of the call that failed, if it involved a peer.
    pub fn operation(&self) -> Option<&'static str> {
        self.0.operation
    }

    /// The other side.
    pub fn peer(&self) -> Option<Peer> {
        self.0.peer
    }

    /// The rank at fault: in the group of a collective, and otherwise in the job.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank.or(self.0.job_rank)
    }

    /// What every rank was doing, if a collective has timed out, or has failed after being stuck for
    /// half its timeout. `{:?}` prints it after the message.
    pub fn status(&self) -> Option<&Status> {
        self.0.status.as_deref()
    }

    pub(crate) fn take_status(&mut self) -> Option<Arc<Status>> {
        self.0.status.take()
    }

    pub(crate) fn set_status(&mut self, status: Option<Arc<Status>>) {
        self.0.status = status;
    }

    pub(crate) fn in_job(mut self, rank: Option<usize>) -> Self {
        self.0.job_rank = rank;
        self
    }

    pub(crate) fn saying(mut self, detail: String) -> Self {
        self.0.detail = Some(detail.into());
        self
    }

    pub(crate) fn during(mut self, operation: &'static str) -> Self {
        self.0.operation = Some(operation);
        self
    }

    pub(crate) fn with(mut self, peer: Option<Peer>, key: Option<Key>) -> Self {
        (self.0.peer, self.0.key) = (peer, key.filter(|key| key.check().is_ok()));
        self
    }

    pub(crate) fn blaming(mut self, rank: Option<usize>) -> Self {
        self.0.rank = rank;
        self
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(Context {
            kind,
            operation: None,
            key: None,
            peer: None,
            rank: None,
            job_rank: None,
            detail: None,
            status: None,
        }))
    }
}

impl From<cm_endpoint::Error> for Error {
    fn from(error: cm_endpoint::Error) -> Self {
        ErrorKind::from(error).into()
    }
}

impl From<mr_registry::Error> for Error {
    fn from(error: mr_registry::Error) -> Self {
        ErrorKind::from(error).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Context {
            kind,
            operation,
            key,
            peer,
            job_rank,
            detail,
            ..
        } = &*self.0;
        if let Some(operation) = operation {
            f.write_str(operation)?;
            if let Some(key) = key {
                write!(f, " of {key}")?;
            }
            match (peer, self.rank()) {
                (Some(peer), Some(rank)) if job_rank.is_some_and(|it| it != rank) => {
                    let job_rank = job_rank.unwrap_or(rank);
                    write!(f, " with rank {rank} (rank {job_rank} of the job, {peer})")?
                }
                (Some(peer), Some(rank)) => write!(f, " with rank {rank} ({peer})")?,
                (Some(peer), None) => write!(f, " with {peer}")?,
                (None, _) => {}
            }
            f.write_str(": ")?;
        }
        match detail {
            Some(detail) => f.write_str(detail),
            None => kind.fmt(f),
        }
    }
}

/// The message, so that returning an error from `main` prints something readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)?;
        self.status().map_or(Ok(()), |it| write!(f, "\n{it}"))
    }
}

impl std::error::Error for Error {}

/// An [`Error`] from a call that took tensors by value, with those tensors.
///
/// A tensor is missing only if a peer that may still write to it has not answered in time.
/// The node frees it once that peer lets go. A failed destination holds unspecified bytes.
pub struct Failure {
    error: Error,
    tensors: Vec<Tensor>,
}

impl Failure {
    pub(crate) fn new(error: Error, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        Self {
            error,
            tensors: tensors.into_iter().collect(),
        }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        self.error.kind()
    }

    /// The tensor that the call was given.
    pub fn into_tensor(self) -> Option<Tensor> {
        self.tensors.into_iter().next()
    }

    /// The tensors of a call that was given several.
    pub fn into_tensors(self) -> Vec<Tensor> {
        self.tensors
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl std::error::Error for Failure {}
