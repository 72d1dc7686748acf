//! Recall, NDCG and diversity of the answers that a version's clients would get.
//!
//! A *case* is a request with its *targets*, the items that its user went on to choose. A *subject*
//! is a version on a device, perhaps under a profile or a beam. Each figure is of an answer's first k ranks,
//! where k is a *cutoff*.

mod agreement;
mod cases;
mod checks;
mod delimited;
#[cfg(test)]
mod fuzz;
mod quality;
mod read;
mod score;
mod settings;

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use recogem_api::v1::RecommendResponse;

pub use self::{
    agreement::Agreement,
    cases::{Case, Target},
    quality::{Figures, Quality},
    read::{read_rows, read_sequences},
    settings::{By, Settings, Subject, in_precision, widest},
};
use self::{
    quality::{Outcome, Tally},
    score::{by_rank, compare},
};
use crate::Error;

/// Subjects take turns on blocks of cases, so each is timed alone, and a change in the machine's
/// speed falls on all. A block has at most this many cases, and about this many ranks in all.
const BLOCK_CASES: usize = 8192;
const BLOCK_RANKS: usize = 1 << 20;

/// The results of one subject.
#[derive(Debug)]
pub struct Report {
    pub quality: Quality,
    /// How well its answers agree with the reference's.
    pub agreement: Agreement,
    /// The time of all cases, in full batches, over their number.
    pub time_per_request: Duration,
}

/// Evaluates each subject, and compares it with the one whose number is `reference`. It tells
/// `progress` how many answers it has.
pub async fn evaluate(
    subjects: &[Subject],
    reference: usize,
    cases: &[Case],
    mut settings: Settings,
    progress: impl Fn(u64),
) -> Result<Vec<Report>, Error> {
    settings.cutoffs = checks::cutoffs(subjects, cases, &settings)?;
    let (by, ranks) = (settings.by, settings.ranks());
    // One batch warms each subject up, and shows at once if it refuses the requests.
    for subject in subjects {
        let batch = cases.len().min(subject.runtime.window() / 2);
        answer(subject, &cases[..batch], &settings, || ()).await?;
    }
    let answered = Cell::new(0);
    let done = || {
        answered.set(answered.get() + 1);
        progress(answered.get());
    };
    let start = |_| (Tally::new(&settings.cutoffs), agreement::Sums::default(), Duration::ZERO);
    let mut sums: Vec<_> = subjects.iter().map(start).collect();
    let others = (0..subjects.len()).filter(|&number| number != reference);
    for block in cases.chunks((BLOCK_RANKS / ranks.max(1)).clamp(1, BLOCK_CASES)) {
        let mut expected = None;
        for number in [reference].into_iter().chain(others.clone()) {
            let (subject, (tally, agreement, time)) = (&subjects[number], &mut sums[number]);
            let started = Instant::now();
            let answers = answer(subject, block, &settings, &done).await?;
            *time += started.elapsed();
            let theirs = expected.as_ref().unwrap_or(&answers);
            for ((case, ours), theirs) in block.iter().zip(&answers).zip(theirs) {
                tally.add(Outcome::new(by, ranks, &subject.version.catalog, ours, &case.targets));
                agreement.add(compare(by, ranks, &theirs.items, &ours.items));
            }
            expected.get_or_insert(answers);
        }
    }
    let reports =
        sums.into_iter().zip(subjects).map(|((tally, agreement, time), subject)| Report {
            quality: tally.finish(&subject.version.catalog),
            agreement: agreement.finish(),
            time_per_request: time.div_f64(cases.len() as f64),
        });
    Ok(reports.collect())
}

/// The answer to each case, up to the last cutoff.
async fn answer(
    subject: &Subject,
    cases: &[Case],
    settings: &Settings,
    done: impl Fn(),
) -> Result<Vec<RecommendResponse>, Error> {
    let (by, ranks) = (settings.by, settings.ranks());
    let answers = stream::iter(cases).map(async |case| {
        let (runtime, request) =
            (subject.runtime.clone(), settings.request(subject, case.request()));
        let task = tokio::spawn(async move {
            let mut answer = runtime.recommend(request).await?;
            let kept = by_rank(by, &answer.items).take(ranks).map(<[_]>::len).sum();
            answer.items.truncate(kept);
            answer.items.shrink_to_fit();
            Ok::<_, recogem_runtime::Error>(answer)
        });
        let answer = task.await.map_err(|why| Error(why.to_string()))?;
        answer.map_err(|why| Error(format!("{}: {why}", case.origin)))
    });
    answers.buffered(2 * subject.runtime.window()).inspect(|_| done()).try_collect().await
}
