//! What must be the same on every rank, and how a difference is put into words.

use serde::{Deserialize, Serialize};
use tensor_transport::{DType, Location};

use crate::ReduceOp;

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub dtype: DType,
    pub location: Location,
    pub op: ReduceOp,
    pub clip_norm: Option<f64>,
    pub skips_non_finite: bool,
    pub compresses: bool,
    pub bucket_bytes: usize,
}

impl Settings {
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            location: Location::Host,
            op: ReduceOp::Avg,
            clip_norm: None,
            skips_non_finite: false,
            compresses: false,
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
        if let Some(limit) = self
            .clip_norm
            .filter(|&limit| limit.is_nan() || limit <= 0.0)
        {
            return Err(format!("clip_norm must be above 0, but is {limit}"));
        }
        if self.compresses && dtype != DType::F32 {
            return Err(format!(
                "only f32 gradients can be compressed, and these are {dtype}"
            ));
        }
        Ok(())
    }

    pub fn is_on_host(&self) -> bool {
        self.location == Location::Host
    }

    /// Whether the norm of all gradients must be known before any weight changes.
    pub fn needs_norm(&self) -> bool {
        self.clip_norm.is_some() || self.skips_non_finite
    }
}

/// Pairs of a subject and its value.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Fingerprint(Vec<(String, String)>);

impl Fingerprint {
    pub fn of(settings: &Settings) -> Self {
        let mut fingerprint = Self::default();
        fingerprint.add("the dtype", settings.dtype);
        fingerprint.add(
            "the server",
            if settings.is_on_host() {
                "on the host"
            } else {
                "on a GPU"
            },
        );
        fingerprint.add("the gradients' reduce op", settings.op);
        fingerprint.add(
            "clip_norm",
            settings
                .clip_norm
                .map_or("unset".into(), |it| it.to_string()),
        );
        fingerprint.add("skip_non_finite", settings.skips_non_finite);
        fingerprint.add("compress_gradients", settings.compresses);
        fingerprint.add("bucket_bytes", settings.bucket_bytes);
        fingerprint
    }

    pub fn add(&mut self, subject: impl Into<String>, value: impl ToString) {
        self.0.push((subject.into(), value.to_string()));
    }

    /// Adds a list that may differ in length.
    pub fn add_all(&mut self, subject: &str, values: impl Iterator<Item = String>) {
        for (index, value) in values.chain(["absent".into()]).enumerate() {
            self.add(format!("{subject} {index}"), value);
        }
    }

    /// The error describes the first difference from rank 0's fingerprint.
    pub fn compare(&self, leaders: &Self) -> Result<(), String> {
        match self
            .0
            .iter()
            .zip(&leaders.0)
            .find(|(own, leaders)| own != leaders)
        {
            Some(((subject, own), (_, leaders))) => {
                Err(format!("{subject} is {own}, but on rank 0 it is {leaders}"))
            }
            None => Ok(()),
        }
    }
}
