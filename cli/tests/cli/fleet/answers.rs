//! Checks recorded calls against what the version that each answer names should say.

use std::{collections::BTreeMap, fs};

use recogem_api::v1::{RecommendRequest, RecommendResponse};
use recogem_demo::{Call, stale};
use serde_json::Value;

use crate::common::beauty;

/// SIDs with their scores, best first.
pub type Ranking = Vec<(Vec<u32>, f64)>;

pub struct Answers {
    pub requests: Vec<RecommendRequest>,
    /// One ranking per request, for the versions named by the key, or by the key and `.something`.
    pub expected: BTreeMap<String, Vec<Ranking>>,
}

pub fn ranking(response: &RecommendResponse) -> Ranking {
    let mut ranking: Ranking =
        response.items.iter().map(|i| (i.sid.to_vec(), i.score.into())).collect();
    // Items that share a SID come together.
    ranking.dedup();
    ranking
}

impl Answers {
    pub const BEAUTY: [&str; 2] = ["lazy-moe-early", "lazy-moe"];

    pub fn beauty() -> Self {
        let mut answers = Self { requests: Vec::new(), expected: BTreeMap::new() };
        for name in Self::BEAUTY {
            let text = fs::read_to_string(beauty().join(name).join("expected.jsonl")).unwrap();
            let case = |line| {
                let case: Value = serde_json::from_str(line).unwrap();
                let request = serde_json::json!({"history": case["history"], "beam": case["beam"], "top_k": 10_000});
                let sids: Vec<_> = serde_json::from_value(case["sids"].clone()).unwrap();
                let scores: Vec<_> = serde_json::from_value(case["scores"].clone()).unwrap();
                (serde_json::from_value(request).unwrap(), sids.into_iter().zip(scores).collect())
            };
            let (requests, rankings): (Vec<RecommendRequest>, _) = text.lines().map(case).unzip();
            assert!(answers.requests.is_empty() || answers.requests == requests);
            answers.requests = requests;
            answers.expected.insert(name.into(), rankings);
        }
        answers
    }

    /// Each call is right, and none went back an epoch.
    pub fn check(&self, calls: &[Call], device: &str) {
        self.check_each(calls, device);
        assert!(stale(calls).is_empty(), "went back an epoch: {:?}", stale(calls)[0]);
    }

    /// No call failed, and each answer is right for the version it names.
    pub fn check_each(&self, calls: &[Call], device: &str) {
        let mut agreement: BTreeMap<&str, Vec<(f64, f64)>> = BTreeMap::new();
        for call in calls {
            let answer = call.answer.as_ref().unwrap_or_else(|_| panic!("{call:?}"));
            let model = answer.version.split('.').next().unwrap();
            let (got, want) = (ranking(answer), &self.expected[model][call.request]);
            assert_eq!(got.len(), want.len(), "{call:?}");
            let score =
                |sid| want.iter().find(|(wanted, _)| wanted == sid).map(|(_, score)| *score);
            if device == "cpu" {
                // A SID that ties with the last may take its place.
                let last = want[want.len() - 1].1;
                for ((sid, got), (_, ranked)) in got.iter().zip(want) {
                    let error = (got - score(sid).unwrap_or(last)).abs().max((got - ranked).abs());
                    assert!(error <= 1e-3, "{sid:?} is off by {error} in {call:?}");
                }
            }
            let errors: Vec<_> =
                got.iter().filter_map(|(sid, s)| Some((s - score(sid)?).abs())).collect();
            let (overlap, error) = (errors.len() as f64 / want.len() as f64, mean(errors));
            // The bf16 bounds are on means. This one keeps a single wrong answer from hiding in them.
            assert!(overlap >= 0.75 && error <= 0.1, "{overlap} and {error} in {call:?}");
            agreement.entry(model).or_default().push((overlap, error));
        }
        for (model, each) in agreement {
            let (overlap, error) = (mean(each.iter().map(|a| a.0)), mean(each.iter().map(|a| a.1)));
            if device != "cpu" {
                println!("{model}: {} answers, overlap {overlap:.4}, error {error:.4}", each.len());
            }
            assert!(overlap >= 0.95 && error <= 0.025);
        }
    }
}

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(s, n), value| (s + value, n + 1.0));
    sum / count
}

/// The versions that `client` got, with repeats left out.
pub fn versions(calls: &[Call], client: usize) -> Vec<&str> {
    let answers = calls.iter().filter(|call| call.client == client).flat_map(|call| &call.answer);
    let mut versions: Vec<_> = answers.map(|answer| answer.version.as_str()).collect();
    versions.dedup();
    versions
}
