//! A version as a rollout sees it, and the reasons to keep one out.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A version's name, its digest, and the digests of its parts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Version {
    pub name: String,
    pub digest: String,
    pub weights: String,
    pub catalog: String,
    pub policy: String,
    pub contract: String,
}

impl Version {
    /// Whether the two differ at most in their catalogs.
    pub fn same_model(&self, other: &Self) -> bool {
        self.weights == other.weights && self.policy == other.policy
    }

    pub(crate) fn shares(&self, part: Part, other: &Self) -> bool {
        match part {
            Part::Version => self.digest == other.digest,
            Part::Weights => self.weights == other.weights,
            Part::Catalog => self.catalog == other.catalog,
            Part::Policy => self.policy == other.policy,
            Part::Model => self.same_model(other),
        }
    }
}

/// Keeps out every version that shares a part with one that was rejected or undone.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Bar {
    pub version: Version,
    pub part: Part,
    pub ground: Ground,
    pub reason: String,
}

impl Bar {
    pub fn stops(&self, version: &Version) -> bool {
        self.version.shares(self.part, version)
    }
}

/// What a bar applies to. A `Model` is weights together with a policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Part {
    Version,
    Weights,
    Catalog,
    Policy,
    Model,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Why a version is barred.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Ground {
    Rejected,
    ShadowFailed,
    RolledBack,
    Undone,
}

impl Ground {
    /// As the reason of a condition or an event.
    pub fn word(self) -> &'static str {
        match self {
            Self::Rejected => "Rejected",
            Self::ShadowFailed => "ShadowFailed",
            Self::RolledBack => "RolledBack",
            Self::Undone => "Undone",
        }
    }
}
