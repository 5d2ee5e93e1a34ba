//! The crates that are published, as their manifests describe them.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use crate::{cargo, process};

/// It needs system packages to build, so only its own stage turns it on.
const LINKED_FEATURE: &str = "rdma-sys";

#[derive(Deserialize)]
pub struct Crate {
    pub name: String,
    pub version: String,
    features: BTreeMap<String, Vec<String>>,
    publish: Option<Vec<String>>,
    metadata: serde_json::Value,
}

impl Crate {
    /// Its features that need only Rust and a C compiler.
    pub fn features(&self) -> impl Iterator<Item = &str> {
        let names = self.features.keys().map(String::as_str);
        names.filter(|name| !["default", LINKED_FEATURE].contains(name))
    }

    /// The features with which docs.rs builds it.
    pub fn documented_features(&self) -> impl Iterator<Item = &str> {
        let names = self.metadata["docs"]["rs"]["features"].as_array();
        names.into_iter().flatten().filter_map(|name| name.as_str())
    }

    /// Its name in Rust code.
    pub fn library(&self) -> String {
        self.name.replace('-', "_")
    }
}

pub fn crates() -> Result<Vec<Crate>> {
    #[derive(Deserialize)]
    struct Workspace {
        packages: Vec<Crate>,
    }

    let json = process::read(&mut cargo::command("metadata --no-deps --format-version=1"))?;
    let mut crates = serde_json::from_str::<Workspace>(&json)?.packages;
    crates.retain(|it| it.publish.is_none());
    Ok(crates)
}
