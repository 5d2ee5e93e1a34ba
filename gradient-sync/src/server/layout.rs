//! Where each named parameter lies in the flat buffer.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::collective::ALIGNMENT;
use crate::{Error, Result};

const ELEMENTS_PER_LINE: usize = ALIGNMENT / size_of::<f32>();

/// The parameters in the order given, each starting on a cache line.
#[derive(Debug, Default)]
pub(super) struct Layout {
    ranges: HashMap<String, Range<usize>>,
    len: usize,
}

impl Layout {
    /// The error describes a name that is used twice.
    pub fn new(outline: &Outline) -> Result<Self, String> {
        let mut layout = Self::default();
        for (name, count) in &outline.parameters {
            let range = layout.len..layout.len + count;
            layout.len = range.end.next_multiple_of(ELEMENTS_PER_LINE);
            if layout.ranges.insert(name.clone(), range).is_some() {
                return Err(format!("two parameters are named {name:?}"));
            }
        }
        Ok(layout)
    }

    /// The number of elements, with the padding.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn range(&self, name: &str) -> Result<Range<usize>> {
        let range = self.ranges.get(name).cloned();
        range.ok_or_else(|| Error::NoSuchParameter { name: name.into() })
    }
}

/// What must be the same on every rank.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Outline {
    /// Names, and numbers of elements.
    pub parameters: Vec<(String, usize)>,
    pub averages: bool,
    pub state_len: usize,
}

impl Outline {
    /// The error describes the first difference from rank 0's outline.
    pub fn compare(&self, leaders: &Self) -> Result<(), String> {
        let count = self.parameters.len().max(leaders.parameters.len());
        for index in 0..count {
            let [own, leaders] = [self, leaders].map(|outline| outline.parameters.get(index));
            if own != leaders {
                let [own, leaders] = [own, leaders].map(|parameter| match parameter {
                    Some((name, count)) => format!("{name:?} with {count} elements"),
                    None => "absent".to_owned(),
                });
                return Err(format!(
                    "parameter {index} is {own}, but on rank 0 it is {leaders}"
                ));
            }
        }
        if self.averages != leaders.averages {
            return Err("the gradients' reduce op differs from rank 0's".into());
        }
        if self.state_len != leaders.state_len {
            return Err("the optimizer is of another kind than rank 0's".into());
        }
        Ok(())
    }
}
