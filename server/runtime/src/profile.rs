//! Which flow a request takes: the profile that it names, or under overload that one's fallback.
//!
//! Falling back shortens the queue, so a short queue does not show that the overload is over. The
//! fallback is therefore held for a time after the queue was last crowded. That time doubles if the
//! crowding comes straight back, and ends early when arrivals halve.

use std::time::{Duration, Instant};

use recogem_contract::Contract;

use crate::{Error, error::quoted};

/// How long arrivals are counted for, and the shortest time for which a fallback is kept.
const WINDOW: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(32);

/// Indices into the contract's flows: the one that the request named, and the one that runs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Choice {
    pub asked: usize,
    pub taken: usize,
}

/// The index of the flow that a request's `profile` names.
pub fn flow_named(contract: &Contract, profile: &str) -> Result<usize, Error> {
    let asked = if profile.is_empty() { Some(0) } else { contract.flow(profile) };
    asked.ok_or_else(|| {
        let names: Vec<_> = contract.flows.iter().map(|flow| quoted(&flow.name)).collect();
        let (profile, names) = (quoted(profile), names.join(", "));
        Error::Invalid(format!("the policy has no profile {profile}; it has {names}"))
    })
}

impl Choice {
    pub fn named(contract: &Contract, profile: &str) -> Result<Self, Error> {
        flow_named(contract, profile).map(|asked| Self { asked, taken: asked })
    }

    /// Follows up to `depth` fallbacks.
    pub fn lowered(self, contract: &Contract, depth: usize) -> Self {
        let next = |&flow: &usize| contract.flow(contract.flows[flow].fallback.as_ref()?);
        let chain = std::iter::successors(Some(self.asked), next).take(depth + 1);
        Self { taken: chain.last().unwrap_or(self.asked), ..self }
    }
}

/// How far requests fall back. It counts only requests whose profile has a fallback.
#[derive(Default)]
pub(crate) struct Fallback(Option<Overload>);

/// One period of overload, including the attempts to leave the fallback.
struct Overload {
    depth: usize,
    hold: Duration,
    /// When the fallback ends, or ended.
    until: Instant,
    /// Since when `arrivals` are counted.
    window: Instant,
    arrivals: u32,
    /// The most arrivals in a second.
    peak: f64,
}

impl Fallback {
    /// Counts a request's arrival, and returns how many steps down its chain of fallbacks it goes.
    pub fn depth(&mut self, now: Instant, crowded: bool) -> usize {
        self.0.take_if(|overload| overload.is_over(now, crowded));
        let start =
            || Overload { depth: 1, hold: WINDOW, until: now, window: now, arrivals: 0, peak: 0.0 };
        let overload = match &mut self.0 {
            None if !crowded => return 0,
            overload => overload.get_or_insert_with(start),
        };
        if crowded {
            if overload.depth == 0 {
                (overload.depth, overload.hold) = (1, LONGEST_HOLD.min(2 * overload.hold));
                (overload.window, overload.arrivals) = (now, 0);
            }
            overload.until = now + overload.hold;
        } else if now >= overload.until {
            overload.depth = 0;
        }
        overload.depth
    }
}

impl Overload {
    fn is_over(&mut self, now: Instant, crowded: bool) -> bool {
        self.arrivals += 1;
        let counted = now.saturating_duration_since(self.window);
        if counted < WINDOW {
            return false;
        }
        let rate = f64::from(self.arrivals) / counted.as_secs_f64();
        (self.window, self.arrivals, self.peak) = (now, 0, self.peak.max(rate));
        // A whole window on this fallback has not been enough.
        self.depth += usize::from(crowded && self.depth > 0);
        (!crowded && rate < self.peak / 2.0) || now > self.until + 2 * WINDOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each arrival's second and depth. The three flows answer 100, 400 and 1,600 requests a second,
    /// and 50 ms of work is a crowd. A phase is a rate, and when it ends.
    fn simulate(phases: &[(f64, f64)]) -> Vec<(f64, usize)> {
        let (start, mut fallback, mut seen) = (Instant::now(), Fallback::default(), Vec::new());
        let (mut now, mut backlog) = (0.0, 0.0f64);
        for &(rate, end) in phases {
            while now < end {
                (now, backlog) = (now + 1.0 / rate, (backlog - 1.0 / rate).max(0.0));
                let depth = fallback.depth(start + Duration::from_secs_f64(now), backlog > 0.05);
                // What would wait longer is refused.
                backlog = (backlog + 0.01 / 4f64.powi(depth.min(2) as i32)).min(0.1);
                seen.push((now, depth));
            }
        }
        seen
    }

    #[test]
    fn a_standing_overload_keeps_its_fallback_and_loses_it_with_the_load() {
        let seen = simulate(&[(90.0, 5.0), (200.0, 125.0), (60.0, 140.0)]);
        assert!(seen.iter().all(|&(at, depth)| (5.0..127.0).contains(&at) || depth == 0));
        let tries = seen.windows(2).filter(|pair| pair[1].1 < pair[0].1).count();
        let full = seen.iter().filter(|&&(at, depth)| (5.0..125.0).contains(&at) && depth == 0);
        assert!(tries <= 8 && full.count() < 100, "{tries}");
    }

    #[test]
    fn a_burst_costs_about_a_second() {
        let seen = simulate(&[(80.0, 5.0), (400.0, 5.1), (80.0, 20.0)]);
        assert!(seen.iter().any(|&(_, depth)| depth == 1));
        assert!(seen.iter().all(|&(at, depth)| (5.0..6.3).contains(&at) || depth == 0));
    }

    #[test]
    fn a_fallback_that_is_not_enough_falls_back_too() {
        let seen = simulate(&[(800.0, 2.0)]);
        assert_eq!((seen[400].1, seen[1500].1), (1, 2));
    }
}
