//! What can go wrong in a group.

use std::fmt;
use std::path::PathBuf;

use tensor_transport::DType;

use crate::{Call, JoinError, ReduceOp};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a join, a collective or a parameter server failed.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
// With a one-byte tag, each layer that passes a result on copies it at odd offsets, which stalls.
#[repr(u64)]
pub enum Error {
    /// A rank died, left or timed out, memory ran out, or an earlier call had failed.
    #[error(transparent)]
    Transport(#[from] tensor_transport::Error),

    #[error(
        "{name} is not set; start the ranks with `tensorverbs launch --ranks N -- COMMAND`, or give \
         each RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
    )]
    #[non_exhaustive]
    Unset { name: &'static str },

    #[error("{name} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    Setting {
        name: &'static str,
        value: String,
        expected: String,
    },

    #[error("cannot join the group: {0}")]
    Join(JoinError),

    #[error(
        "the ranks disagree: rank {} called {}, but rank {} called {}; every rank must make the same \
         calls in the same order",
        .first.0, .first.1, .second.0, .second.1
    )]
    #[non_exhaustive]
    Mismatch {
        first: (usize, Call),
        second: (usize, Call),
    },

    #[error("{what} has a length of {len}, but the other arguments call for {expected}")]
    #[non_exhaustive]
    Length {
        what: &'static str,
        len: usize,
        expected: usize,
    },

    #[error(
        "the ranks disagree: in all_to_all, rank {from} sends {sent} elements to rank {to}, which expects {expected}"
    )]
    #[non_exhaustive]
    PartsDiffer {
        from: usize,
        to: usize,
        sent: usize,
        expected: usize,
    },

    #[error("{op} is not defined for {dtype}")]
    #[non_exhaustive]
    Unsupported { dtype: DType, op: ReduceOp },

    #[error("there is no rank {rank} in a group of {size}")]
    #[non_exhaustive]
    NoSuchRank { rank: usize, size: usize },

    #[error(
        "the group is in another collective; calls from several threads would have no common order \
         across ranks, so make them one at a time"
    )]
    Busy,

    #[error("rank {rank} sent a message that makes no sense; run the same release on every rank")]
    #[non_exhaustive]
    Garbled { rank: usize },

    #[error("cannot build the parameter server: on rank {rank}, {}", printable(.problem))]
    #[non_exhaustive]
    Build { rank: usize, problem: String },

    #[error("there is no parameter named {name:?}")]
    #[non_exhaustive]
    NoSuchParameter { name: String },

    #[error("there is no untrained tensor named {name:?}")]
    #[non_exhaustive]
    NoSuchUntrained { name: String },

    #[error("the gradient of {name:?} cannot be borrowed twice")]
    #[non_exhaustive]
    BorrowedTwice { name: String },

    #[error("the gradient of {name:?} has been marked, and is the server's until the step")]
    #[non_exhaustive]
    AlreadyMarked { name: String },

    #[error("cannot {action} {when}")]
    #[non_exhaustive]
    OutOfTurn {
        action: &'static str,
        when: &'static str,
    },

    #[error(
        "{name:?} has no optimizer; give the builder one, or update it yourself between \
         sum_gradients and hand_out_weights"
    )]
    #[non_exhaustive]
    NoOptimizer { name: String },

    #[error("cannot {action} the checkpoint in {folder:?}: on rank {rank}, {}", printable(.problem))]
    #[non_exhaustive]
    Checkpoint {
        action: &'static str,
        folder: PathBuf,
        rank: usize,
        problem: String,
    },

    #[error("cannot {action} {path:?}: {}", printable(.problem))]
    #[non_exhaustive]
    Model {
        action: &'static str,
        path: PathBuf,
        problem: String,
    },

    #[error("the model's header is refused: {}", printable(.problem))]
    #[non_exhaustive]
    Header { problem: String },

    #[error(
        "a step or a load of this parameter server failed, so its weights are part old and part \
         new; load a checkpoint"
    )]
    StepFailed,
}

impl Error {
    /// The rank at fault, where the error points to one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Transport(error) => error.rank(),
            Self::Garbled { rank } | Self::Build { rank, .. } | Self::Checkpoint { rank, .. } => {
                Some(*rank)
            }
            _ => None,
        }
    }
}

/// The message, so that returning an error from `main` prints something readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        Self::Join(error)
    }
}

impl From<tensor_transport::Failure> for Error {
    fn from(failure: tensor_transport::Failure) -> Self {
        Self::Transport(failure.into())
    }
}

/// Words that may come from another rank or a file, with nothing that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
