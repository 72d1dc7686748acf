use recogem_engine_cpu::Cpu;
use recogem_engine_reference::{
    Sizes, check_floor, check_hidden_items, check_random_cases, check_sampling, check_scoring,
};

#[test]
fn random_compositions_equal_the_reference() {
    let tally = check_random_cases(&Cpu::new(), &Sizes::SMALL, 0..60);
    println!("{tally:?}");
    assert!(tally.tied > tally.requests / 10 && tally.empty > tally.requests / 50, "{tally:?}");
}

#[test]
fn wide_beams_over_many_codes_equal_the_reference() {
    let sizes = Sizes { codes: 200..=400, items: 5000..=9000, requests: 2, ..Sizes::LARGE };
    let tally = check_random_cases(&Cpu::new(), &sizes, 0..3);
    assert!(tally.empty < tally.requests / 2, "{tally:?}");
}

#[test]
fn hidden_items_have_no_influence() {
    check_hidden_items(&Cpu::new());
}

#[test]
fn samples_follow_the_model_whatever_their_batch() {
    let (chi_squared, freedom) = check_sampling(&Cpu::new());
    println!("χ² is {chi_squared:.0} at {freedom} degrees of freedom");
}

#[test]
fn given_sids_and_log_probabilities_equal_the_reference() {
    let (several, over_a_batch) = check_scoring(&Cpu::new(), &Sizes::SMALL, 0..6);
    assert!(several > over_a_batch && over_a_batch > 0, "{several} and {over_a_batch}");
    check_scoring(&Cpu::new(), &Sizes::SMALL, 6..40);
    // More SIDs than the engine runs at once.
    let sizes = Sizes { codes: 20..=40, levels: 3..=3, items: 2000..=3000, ..Sizes::SMALL };
    assert!(check_scoring(&Cpu::new(), &sizes, 0..3).1 > 0);
}

#[test]
fn a_floor_from_top_k_skips_rows_and_changes_no_result() {
    let rows = check_floor(&Cpu::new(), 6, 0..24);
    let [floored, plain] = [0, 1].map(|way| rows.iter().map(|batch| batch[way]).sum::<u64>());
    println!("{floored} rows, and {plain} with no floor");
    assert!(10 * floored < 9 * plain);
}
