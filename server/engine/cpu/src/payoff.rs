//! Whether looking for a floor pays, for the traffic that a flow has had.
//!
//! It saves rows but runs each step several times, and every run reads the step's weights. So it does
//! not pay where scores are flat, or few beams are alive anyway.

use parking_lot::Mutex;

/// Reading a step's weights takes about as long as running this many rows through them.
const RUN_ROWS: usize = 16;
/// One search in this many tries the choice that has been costing more, to notice a change.
const TRIAL: u32 = 128;
/// The weight of the latest search in a moving average of costs.
const RECENCY: f32 = 0.1;

/// What a group's search ran.
#[derive(Debug, Clone, Copy, Default)]
pub struct Work {
    pub rows: usize,
    /// How many times a step ran. Each run reads that step's weights.
    pub runs: usize,
}

impl Work {
    fn cost(self) -> f32 {
        (self.rows + RUN_ROWS * self.runs) as f32
    }
}

#[derive(Default)]
pub struct Payoff(Mutex<State>);

#[derive(Default)]
struct State {
    /// The moving average of searches' costs, without and with a floor. Each cost is a share of
    /// that of a plain search with every beam alive.
    costs: [Option<f32>; 2],
    searches: u32,
}

impl Payoff {
    /// `full` is what the plain search runs if every beam is alive, and `least` about the least with a
    /// floor. `None` if that leaves nothing to choose.
    pub fn wants_floor(&self, full: Work, least: Work) -> Option<bool> {
        if least.cost() >= full.cost() {
            return None;
        }
        let mut state = self.0.lock();
        state.searches = state.searches.wrapping_add(1);
        let pays = state.costs[1].unwrap_or(0.0) < state.costs[0].unwrap_or(1.0);
        Some(pays != state.searches.is_multiple_of(TRIAL))
    }

    pub fn note(&self, with_floor: bool, ran: Work, full: Work) {
        let mut state = self.0.lock();
        let (share, cost) = (ran.cost() / full.cost(), &mut state.costs[usize::from(with_floor)]);
        *cost = Some(cost.map_or(share, |cost| cost + RECENCY * (share - cost)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,280 searches look for a floor, if that runs `rows` of 400.
    fn floored(payoff: &Payoff, rows: usize) -> usize {
        let (full, least) = (Work { rows: 400, runs: 4 }, Work { rows: 60, runs: 8 });
        let search = |_: &u32| {
            let with_floor = payoff.wants_floor(full, least).unwrap();
            payoff.note(with_floor, if with_floor { Work { rows, runs: 10 } } else { full }, full);
            with_floor
        };
        (0..10 * TRIAL).filter(search).count()
    }

    #[test]
    fn the_cheaper_way_gets_nearly_all_searches_and_a_change_is_noticed() {
        let payoff = Payoff::default();
        assert_eq!(floored(&payoff, 390), 11);
        assert!(floored(&payoff, 80) > 500);
        assert_eq!(floored(&payoff, 80), 1270);
        assert!(floored(&payoff, 400) < 40);
    }
}
