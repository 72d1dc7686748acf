//! The device memory that a version will take, found without a card.

use recogem_contract::Plan;
use recogem_engine::{Error, context_cache::Cached};

use crate::{
    catalog::CatalogSize, constant::Constant, context_cache::pool_bytes, kernels::Target,
    schedule::Requirements,
};

/// Bytes of device memory, besides the driver's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    /// For each version whose weights differ.
    pub weights: usize,
    /// For each version whose catalog differs: its trie, its boosts and room for filters.
    pub catalog: usize,
    /// Once for all versions of the contract.
    pub arena: usize,
    /// What the context cache keeps, in memory that versions leave free.
    pub cached: Option<Cached>,
}

impl Footprint {
    pub(crate) fn of(requirements: &Requirements, plan: &Plan, catalog: &CatalogSize) -> Self {
        let &Requirements { ref constants, arena, ref layout, .. } = requirements;
        let mut bytes = Footprint {
            weights: 0,
            catalog: catalog.masks(&plan.contract).bytes(),
            arena,
            cached: layout.cached,
        };
        for constant in constants {
            let is_catalog = matches!(constant, Constant::Catalog(_));
            let sum = if is_catalog { &mut bytes.catalog } else { &mut bytes.weights };
            *sum += constant.bytes(&plan.contract, catalog);
        }
        bytes
    }

    pub fn total(self) -> usize {
        self.weights + self.catalog + self.arena
    }

    /// The size of the context cache on a card of so many bytes. See [`crate::Cuda::with_context_cache`].
    pub fn context_cache(self, plan: &Plan, card: usize, limit: Option<u64>) -> usize {
        let free = card.saturating_sub(self.total());
        self.cached.map_or(0, |cached| pool_bytes(cached, &plan.contract, limit, free))
    }
}

pub fn footprint(plan: &Plan, catalog: &CatalogSize, target: Target) -> Result<Footprint, Error> {
    Ok(Footprint::of(&Requirements::of(plan, target, &[])?, plan, catalog))
}
