//! What is known of a fleet at one moment.

use std::collections::BTreeMap;

use recogem_rollout::{Pod, Version};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct View {
    pub pods: BTreeMap<String, Pod>,
    pub resolution: Resolution,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Resolution {
    /// Where the reference last pointed, or why that fails the gate.
    pub found: Option<Result<Version, String>>,
    /// Why the reference cannot be resolved just now.
    pub unresolved: Option<String>,
}

impl Resolution {
    pub fn wanted(&self) -> Option<&Version> {
        self.found.as_ref()?.as_ref().ok()
    }
}
