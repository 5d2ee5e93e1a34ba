//! The variables of the environment, as a join reads them.

use crate::{Error, Result};

/// A variable that is set.
#[derive(Clone)]
pub(super) struct Variable {
    pub name: &'static str,
    pub value: String,
}

impl Variable {
    pub fn count(&self) -> Option<usize> {
        self.value.parse().ok()
    }

    pub fn number(self, least: usize, most: usize) -> Result<usize> {
        let number = self.count().filter(|n| (least..=most).contains(n));
        number.ok_or_else(|| Error::Setting {
            name: self.name,
            value: self.value,
            expected: format!("a number from {least} to {most}"),
        })
    }
}

/// The environment: a variable's value, the age of some, and the launcher's job id.
/// Tests give their own.
pub(super) struct Variables<'a> {
    pub value: &'a dyn Fn(&str) -> Option<String>,
    pub age: &'a dyn Fn(&[&str]) -> usize,
    pub job_id: &'a dyn Fn() -> Option<String>,
}

impl Variables<'_> {
    pub fn get(&self, name: &str) -> Option<String> {
        (self.value)(name)
    }

    pub fn first_of(&self, names: &[&'static str]) -> Option<Variable> {
        let read = |&name: &&'static str| self.get(name).map(|value| Variable { name, value });
        names.iter().find_map(read)
    }
}
