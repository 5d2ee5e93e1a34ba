//! What must be the same on every rank, and how a difference is put into words.

use serde::{Deserialize, Serialize};
use tensor_transport::{DType, Location};

use crate::group::CompoundCall;
use crate::{ReduceOp, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct ServerSettings {
    pub dtype: DType,
    pub location: Location,
    pub op: ReduceOp,
    pub clip_norm: Option<f64>,
    pub skips_non_finite: bool,
    pub compresses: bool,
    pub is_elastic: bool,
    /// Ranks may differ in this.
    pub always_overlaps: bool,
    pub bucket_bytes: usize,
}

impl ServerSettings {
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            location: Location::Host,
            op: ReduceOp::Avg,
            clip_norm: None,
            skips_non_finite: false,
            compresses: false,
            is_elastic: false,
            always_overlaps: false,
            bucket_bytes: 25 << 20,
        }
    }

    pub fn validate(&self) -> Result<(), String> {
        let Self { op, dtype, .. } = *self;
        if !matches!(op, ReduceOp::Avg | ReduceOp::Sum) {
            return Err(format!(
                "the gradients' reduce op is {op}, but must be avg or sum"
            ));
        }
        if let Some(limit) = self.clip_norm.filter(|&it| it.is_nan() || it <= 0.0) {
            return Err(format!("clip_norm must be above 0, but is {limit}"));
        }
        if self.compresses && dtype != DType::F32 {
            return Err(format!(
                "only f32 gradients can be compressed, and these are {dtype}"
            ));
        }
        Ok(())
    }

    /// Whether the norm of all gradients must be known before any weight changes.
    pub fn needs_norm(&self) -> bool {
        self.clip_norm.is_some() || self.skips_non_finite
    }
}

/// A server in words, as pairs of a subject and its value.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Description(Vec<(String, String)>);

impl Description {
    pub fn of(settings: &ServerSettings) -> Self {
        let place = match settings.location {
            Location::Host => "on the host",
            _ => "on a GPU",
        };
        let clip_norm = settings.clip_norm.map(|it| it.to_string());
        let mut description = Self::default();
        description.add("the dtype", settings.dtype);
        description.add("the server", place);
        description.add("the gradients' reduce op", settings.op);
        description.add("clip_norm", clip_norm.as_deref().unwrap_or("unset"));
        description.add("skip_non_finite", settings.skips_non_finite);
        description.add("compress_gradients", settings.compresses);
        description.add("bucket_bytes", settings.bucket_bytes);
        description
    }

    fn add(&mut self, subject: &str, value: impl ToString) {
        self.0.push((subject.into(), value.to_string()));
    }

    pub fn replace(&mut self, subject: &str, value: String) {
        if let Some(entry) = self.0.iter_mut().find(|it| it.0 == subject) {
            entry.1 = value;
        }
    }

    /// Adds a list that may differ in length.
    pub fn add_all(&mut self, subject: &str, values: impl Iterator<Item = String>) {
        for (index, value) in values.chain(["absent".into()]).enumerate() {
            self.add(&format!("{subject} {index}"), value);
        }
    }

    /// It is a collective. The inner error describes this rank's first difference.
    pub fn compare_with_rank_0(&self, call: &mut CompoundCall<'_>) -> Result<Result<(), String>> {
        let encoded = postcard::to_stdvec(self).expect("a description always serializes");
        Ok(
            match postcard::from_bytes(&call.bytes_of_rank(0, encoded)?) {
                Ok(leaders) => self.compare(&leaders),
                Err(_) => Err("rank 0's settings cannot be read".into()),
            },
        )
    }

    /// The error describes the first difference from rank 0's description.
    pub fn compare(&self, leaders: &Self) -> Result<(), String> {
        for ((subject, own), (leaders_subject, leaders)) in self.0.iter().zip(&leaders.0) {
            if (subject, own) != (leaders_subject, leaders) {
                return Err(format!("{subject} is {own}, but on rank 0 it is {leaders}"));
            }
        }
        Ok(())
    }
}
