//! Finds a model's tensors among all that a training script saved.
//!
//! A file's nested dictionaries give names such as `state_dict.model.shared.weight`. The model is
//! under the prefix that leaves the most names of its graph.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use recogem_contract::Graph;

use super::{
    Saved, Tensors, derive,
    names::{listed, matches, unwrapped},
};

/// Words in the names of dictionaries that only training reads.
const OF_TRAINING: [&str; 7] = ["optim", "sched", "scaler", "rng", "random", "loops", "callbacks"];

pub(super) struct Located {
    /// Those under the prefix, by the graph's names.
    pub tensors: Tensors,
    /// The names of `tensors` that the globs ignore under the name that they were saved with.
    pub ignored: Vec<String>,
    /// Tensors that share a dictionary with the model's, but not their prefix.
    pub beside: Vec<String>,
    /// Other dictionaries that may hold weights.
    pub elsewhere: BTreeSet<String>,
}

/// Saved names that start with `saved` have `wanted` there in the graph.
struct Prefix<'a> {
    saved: &'a str,
    wanted: &'a str,
}

pub(super) fn locate(saved: &Tensors, graph: &Graph, globs: &[String]) -> Result<Located> {
    let is_ignored = |name: &str, tensor: &Saved| {
        let own = name.strip_prefix(&tensor.dict).unwrap_or(name);
        // Lightning's `save_hyperparameters()` pickles a module that is an argument a second time.
        tensor.dict.starts_with("hyper_parameters.")
            || globs.iter().any(|glob| matches(glob, name) || matches(glob, own))
    };
    // An exported graph may itself have the names of a wrapped module.
    let is_plain = graph.weights.keys().all(|name| unwrapped(name) == *name);
    let plain = |name: &String| if is_plain { unwrapped(name) } else { name.clone() };
    let all: Vec<_> = saved.iter().map(|(name, t)| (plain(name), is_ignored(name, t))).collect();
    let mut wanted = BTreeSet::new();
    for (name, shape) in &graph.weights {
        wanted.extend(derive::sources(name, shape).take(1).chain([name.clone()]));
    }
    let Some(prefix) = best_prefix(&all, &wanted)? else {
        ensure!(!saved.is_empty(), "the checkpoint has no tensors");
        bail!(
            "the checkpoint has no tensor of the model's, such as `{}`, under any prefix. It has \
             {}",
            graph.weights.keys().next().map_or("", String::as_str),
            listed(by_likelihood(saved))
        );
    };

    let renamed = |name: &str| Some([prefix.wanted, name.strip_prefix(prefix.saved)?].concat());
    let is_wanted = |name: &str| renamed(name).is_some_and(|name| wanted.contains(&name));
    let both = saved.iter().zip(&all);
    let dicts: BTreeSet<_> =
        both.clone().filter(|(_, (name, _))| is_wanted(name)).map(|((_, t), _)| &t.dict).collect();
    let (mut tensors, mut ignored) = (Tensors::new(), Vec::new());
    let (mut beside, mut elsewhere) = (Vec::new(), BTreeSet::new());
    for ((full, tensor), (name, is_ignored)) in both {
        match renamed(name) {
            Some(name) if dicts.contains(&tensor.dict) => {
                ignored.extend((*is_ignored && name != *full).then(|| name.clone()));
                let other = tensors.insert(name, tensor.clone());
                ensure!(other.is_none(), "tensor `{full}` is saved both wrapped and plain");
            }
            _ if *is_ignored => {}
            _ if dicts.contains(&tensor.dict) => beside.push(full.clone()),
            _ if may_be_weights(tensor) => {
                let dict = tensor.dict.strip_suffix('.').unwrap_or(full);
                elsewhere.insert(dict.into());
            }
            _ => {}
        }
    }
    Ok(Located { tensors, ignored, beside, elsewhere })
}

/// `saved` has each name, and whether it is ignored. `None` if no prefix gives any of `wanted`.
fn best_prefix<'a>(
    saved: &'a [(String, bool)],
    wanted: &'a BTreeSet<String>,
) -> Result<Option<Prefix<'a>>> {
    let cuts = |name: &'a str| [0].into_iter().chain(name.match_indices('.').map(|cut| cut.0 + 1));
    let Some((first, last)) = wanted.first().zip(wanted.last()) else { return Ok(None) };
    let (mut best, mut most) = (Vec::new(), (0, 0));
    // The graph may have a prefix that the file lacks, as when a wrapper was exported.
    for shared in cuts(first).map(|at| &first[..at]).filter(|start| last.starts_with(start)) {
        let rests: BTreeSet<_> = wanted.iter().map(|name| &name[shared.len()..]).collect();
        let mut found = BTreeMap::<_, (usize, usize)>::new();
        for (name, is_ignored) in saved {
            for at in cuts(name).filter(|&at| rests.contains(&name[at..])) {
                let (counted, all) = found.entry(&name[..at]).or_default();
                (*counted, *all) = (*counted + usize::from(!is_ignored), *all + 1);
            }
        }
        if let Some(&top) = found.values().max().filter(|&&top| top > most) {
            let tied = found.into_iter().filter(|found| found.1 == top);
            best = tied.map(|(saved, _)| Prefix { saved, wanted: shared }).collect();
            most = top;
        }
    }
    if let [_, .., other] = &best[..] {
        bail!(
            "the checkpoint has the model's tensors more than once, under {}. Name those that are \
             not to be served, as in --ignore-tensors '{}*'",
            listed(best.iter().map(|prefix| prefix.saved)),
            other.saved
        );
    }
    Ok(best.pop())
}

fn may_be_weights(tensor: &Saved) -> bool {
    let dict = tensor.dict.to_lowercase();
    tensor.element.dtype().is_ok()
        && !tensor.shape.is_empty()
        && !OF_TRAINING.iter().any(|word| dict.contains(word))
}

/// The names, with those that may be a model's first.
fn by_likelihood(saved: &Tensors) -> Vec<&String> {
    let mut names: Vec<_> = saved.keys().collect();
    names.sort_by_key(|name| !may_be_weights(&saved[*name]));
    names
}
