//! A request's `candidates`: which are scored, and how their scores become a ranking.

use recogem_catalog::Catalog;
use recogem_contract::Flow;
use recogem_engine::{Ranking, SidTree};

use crate::{
    Error,
    items::{Wanted, boost_table},
};

/// The candidates that the catalog has and the request allows, each once.
pub(crate) struct Candidates {
    /// In the order of their SIDs.
    items: Vec<Candidate>,
    /// How many of the request's candidates the catalog lacks.
    pub unknown: usize,
}

struct Candidate {
    /// Its rank in the catalog's trie.
    rank: u32,
    /// Its position in the request, which settles a tie.
    position: u32,
    /// Its SID's position among the distinct SIDs.
    sid: u32,
}

impl Candidates {
    /// Also gives their distinct SIDs, for the engine.
    pub fn new(
        catalog: &Catalog,
        flow: &Flow,
        ids: &[String],
        wanted: &Wanted,
        prefix: &[u32],
    ) -> Result<(Self, SidTree), Error> {
        let found = catalog.find_all(ids);
        let unknown = found.iter().filter(|item| item.is_none()).count();
        let allowed = |(item, position): (Option<u32>, u32)| {
            let (rank, sid) = (catalog.rank(item?)?, catalog.sid(item?));
            (wanted.allows(rank) && sid.starts_with(prefix)).then_some((rank, position, sid))
        };
        let mut allowed = Vec::from_iter(found.into_iter().zip(0..).filter_map(allowed));
        allowed.sort_unstable_by_key(|&(rank, position, _)| (rank, position));
        allowed.dedup_by_key(|&mut (rank, ..)| rank);
        let by_sid = allowed.chunk_by(|a, b| a.2 == b.2);
        let items = by_sid.clone().zip(0..).flat_map(|(sharing, sid)| {
            sharing.iter().map(move |&(rank, position, _)| Candidate { rank, position, sid })
        });
        let sids = SidTree::new(catalog.trie(), flow, by_sid.map(|sharing| sharing[0].2));
        // The trie has every available item, so this is the only way to fail.
        let why =
            "a candidate's SID has fewer codes than the others, which needs `constrain: true`";
        Ok((
            Self { items: items.collect(), unknown },
            sids.ok_or_else(|| Error::Invalid(why.into()))?,
        ))
    }

    /// From the engine's scores of the SIDs to the best `top_k` candidates: a ranking with an entry
    /// for each, and their ranks. Each has its own boost. One whose score is not finite is left out.
    pub fn rank(
        &self,
        catalog: &Catalog,
        flow: &Flow,
        scored: &Ranking,
        top_k: usize,
    ) -> (Ranking, Vec<u32>) {
        let (levels, steps) = (catalog.levels(), flow.steps.len());
        let weight = flow.steps[steps - 1].parts.boost.get();
        let values = flow.boost.as_ref().map(|boost| &boost_table(catalog, boost).items);
        let score = |one: &Candidate| {
            let boost = values.map_or(0.0, |values| weight * values[one.rank as usize]);
            scored.scores[one.sid as usize] + boost
        };
        let mut best = Vec::from_iter(self.items.iter().map(|one| (score(one), one)));
        best.retain(|(score, _)| score.is_finite());
        best.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.position.cmp(&b.1.position)));
        best.truncate(top_k);
        let mut ranking = Ranking::default();
        for &(score, &Candidate { sid, .. }) in &best {
            ranking.scores.push(score);
            ranking.codes.extend(&scored.codes[sid as usize * levels..][..levels]);
            ranking.logprobs.extend(scored.logprobs_of(sid as usize));
        }
        (ranking, best.iter().map(|(_, one)| one.rank).collect())
    }
}
