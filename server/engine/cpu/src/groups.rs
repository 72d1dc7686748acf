//! Cuts a batch into groups of about equal work, each of which runs its whole search on one thread.
//! Threads that have no group help inside the kernels.

use std::cell::OnceCell;

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use recogem_engine::Ranking;
use recogem_kernels_cpu::helped;

/// The most beams of a group. Each step reads all its weights once for a group, even a first step
/// with one row for each request, so larger groups read less. Smaller ones stay in a core's cache.
pub const GROUP_ROWS: usize = 576;
/// Long contexts make groups smaller, which bounds the keys and values held at once.
const GROUP_TOKENS: usize = 2048;

thread_local! {
    /// The pool that an adopted thread leads. In rayon's global one, a batch would queue behind the
    /// hashing and packing of a new version.
    static POOL: OnceCell<Option<ThreadPool>> = const { OnceCell::new() };
}

/// Makes this thread a worker of a pool of its own, so that a small batch wakes no other thread.
pub fn adopt_thread() {
    let pool = ThreadPoolBuilder::new().use_current_thread();
    let pool = pool.thread_name(|i| format!("cpu-engine-{i}"));
    POOL.with(|own| _ = own.get_or_init(|| pool.build().ok()));
}

/// Runs a batch in groups, and returns each member's ranking in order. `sizes` has each one's rows
/// and context tokens.
pub fn run(
    sizes: impl ExactSizeIterator<Item = (usize, usize)>,
    search: impl Fn(&[usize]) -> Vec<Ranking> + Sync,
) -> Vec<Ranking> {
    if sizes.len() == 1 && POOL.with(|pool| pool.get().is_some_and(Option::is_some)) {
        return helped(|| search(&[0]));
    }
    let groups = split(sizes, rayon::current_num_threads());
    let run = |members: &Vec<usize>| members.clone().into_iter().zip(search(members));
    // The scope moves a caller that is in no pool onto the global one.
    let mut rankings: Vec<_> =
        rayon::scope(|_| groups.par_iter().with_max_len(1).flat_map_iter(run).collect());
    rankings.sort_unstable_by_key(|&(member, _)| member);
    rankings.into_iter().map(|(_, ranking)| ranking).collect()
}

/// Each group's members, as indices of `sizes`, which has each query's most rows and its tokens.
fn split(sizes: impl Iterator<Item = (usize, usize)>, threads: usize) -> Vec<Vec<usize>> {
    let mut sizes: Vec<_> =
        sizes.enumerate().map(|(i, (rows, tokens))| (rows, tokens, i)).collect();
    let (rows, tokens) = sizes.iter().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
    let needed = rows.div_ceil(GROUP_ROWS).max(tokens.div_ceil(GROUP_TOKENS)).max(1);
    let count = needed.next_multiple_of(threads);

    // Queries are handed out from the largest down, one to each group, in alternating directions.
    sizes.sort_unstable();
    let mut groups = vec![Vec::new(); count.min(sizes.len())];
    for round in sizes.rchunks(count) {
        groups.reverse();
        groups.iter_mut().zip(round.iter().rev()).for_each(|(group, size)| group.push(size.2));
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each group's lengths of context, in order of their sum.
    fn lengths_of_groups(lengths: &[usize], beam: usize, threads: usize) -> Vec<Vec<usize>> {
        let mut groups = split(lengths.iter().map(|&len| (beam, len)), threads);
        groups.iter_mut().flatten().for_each(|member| *member = lengths[*member]);
        groups.sort_by_key(|group| (group.iter().sum::<usize>(), group.clone()));
        groups
    }

    #[test]
    fn long_and_short_contexts_are_spread_over_the_threads() {
        assert_eq!(
            lengths_of_groups(&[80, 70, 60, 50, 4, 3, 2, 1], 20, 2),
            [[70, 60, 3, 2], [80, 50, 4, 1]]
        );
        assert_eq!(lengths_of_groups(&[1, 9, 5], 20, 2), [vec![5, 1], vec![9]]);
    }

    #[test]
    fn wide_beams_and_long_contexts_make_more_groups_but_no_empty_one() {
        assert_eq!(lengths_of_groups(&[1; 12], GROUP_ROWS / 4, 2), [[1; 3]; 4]);
        assert_eq!(lengths_of_groups(&[GROUP_TOKENS; 3], 1, 1), [[GROUP_TOKENS]; 3]);
        assert_eq!(lengths_of_groups(&[7], 4 * GROUP_ROWS, 8), [[7]]);
        assert!(lengths_of_groups(&[], 1, 2).is_empty());
    }
}
