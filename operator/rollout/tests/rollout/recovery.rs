//! A status that is restored, lost, inherited, or written by an earlier release.

use std::sync::Arc;

use recogem_rollout::{Cause, State, Verb};
use serde_json::{Value, json};

use crate::{
    rules::{Step, version},
    story::Story,
    world::{Action, World},
};

fn back_up(story: &mut Story) {
    story.world.backup = Some((story.world.status.clone(), story.world.published));
}

#[test]
fn a_restored_status_learns_from_the_pods_and_decides_anew() {
    let mut story = Story::with(&[], |rules| rules.memos = true);
    back_up(&mut story);
    story.want_each(&["w2", "w2.a", "fatal.a"]);
    let epoch = story.state().epoch;
    story.act(Action::Restore);
    assert_eq!(story.run(), "w1+w2.a");
    let causes = Vec::from_iter(story.state().history.iter().map(|entry| entry.cause));
    assert_eq!(causes, [Cause::First, Cause::Recovery, Cause::NewModel]);
    assert!(story.state().epoch > epoch);
}

#[test]
fn a_lost_status_gets_its_undo_and_its_pause_back() {
    let mut story = Story::with(&[], |rules| rules.memos = true);
    story.want_each(&["w2", "w3"]);
    story.command(Verb::Pause);
    story.command(Verb::Undo);
    let epoch = story.state().epoch;
    story.world.status = Arc::default();
    assert_eq!(story.run(), "w2");
    assert!(story.state().paused && story.state().epoch == epoch);
}

#[test]
fn old_pods_that_are_ahead_get_a_newer_epoch() {
    let mut story = Story::with(&[], |rules| rules.without = Some(Step::Pair));
    back_up(&mut story);
    story.want("w2");
    let epoch = story.state().epoch;
    story.act(Action::Restore);
    assert_eq!(story.run(), "w1");
    assert!(story.state().epoch > epoch);
}

#[test]
fn a_resource_made_again_keeps_an_undone_model_out_and_the_newest_catalog_in() {
    let mut story = Story::new(&[]);
    story.want_each(&["w2", "w3", "w3.a", "w3"]);
    story.command(Verb::Undo);
    let (status, published) = (State::inherit(story.state().memo()).into(), story.world.published);
    story.world = World { status, published, ..World::default() };
    assert_eq!(story.run(), "w2+w3.a");
    assert_eq!(story.command(Verb::Undo), "w1+w3.a");
}

#[test]
fn a_status_of_the_first_release_loses_no_field() {
    let text = include_str!("state-0.1.json");
    let old: Value = serde_json::from_str(text).unwrap();
    let mut new = json!(serde_json::from_str::<State>(text).unwrap());
    new.as_object_mut().unwrap().remove("catalogsPaused");
    new["window"].as_object_mut().unwrap().remove("evictions");
    assert_eq!(new, old);
}

#[test]
fn a_canary_of_the_first_release_carries_on() {
    let mut story = Story::with(&[(10, None)], |rules| rules.without = Some(Step::Pair));
    let status = serde_json::from_str(include_str!("state-0.1.json")).unwrap();
    story.world = World { status: Arc::new(status), ..World::default() };
    assert_eq!(story.want("w3.a"), "w2, 10% w3.a");
    assert_eq!(story.state().window.as_ref().unwrap().epoch, 4);
    story.rules.without = None;
    assert_eq!(story.run(), "w2+w3.a, 10% w3.a");
    assert!(story.state().block(&version("fatal")).is_some());
    assert_eq!(story.command(Verb::Undo), "w2+w3.a");
    assert_eq!(story.command(Verb::Undo), "w1+w3.a");
}

/// It was written during a canary, while a new catalog was being staged for both models.
#[test]
fn a_status_of_release_0_2_loses_no_field_and_carries_on() {
    let text = include_str!("state-0.2.json");
    let status: State = serde_json::from_str(text).unwrap();
    assert_eq!(json!(status), serde_json::from_str::<Value>(text).unwrap());
    let mut story = Story::new(&[(10, None)]);
    story.world = World { status: Arc::new(status), ..World::default() };
    assert_eq!(story.want("w5.b"), "w3+w5.b, 10% w5.b");
    assert_eq!(story.command(Verb::Undo), "w3+w5.b");
    assert_eq!(story.command(Verb::Undo), "w2+w5.b");
}
