//! Damaged text from outside: the command in an annotation, and the memo in a pod's report.

use recogem_rollout::{Command, Verb};

use crate::story::Story;
use recogem_damage::damaged;

const WORDS: [&str; 8] = ["", " ", "-to", "0", "99", "9999999999999999999", "null", "é"];

/// The operator knows that it has carried a command out by comparing the two texts.
#[test]
fn a_command_that_parses_is_written_as_it_was_read() {
    let mut parsed = 0;
    for original in ["pause-all 17", "undo 17", "undo-catalog-to v1 17"] {
        let texts = damaged(original.as_bytes(), &WORDS, 2).take(1000).flat_map(String::from_utf8);
        for text in texts {
            if let Ok(command) = text.parse::<Command>() {
                assert_eq!(command.to_string(), text);
                parsed += 1;
            }
        }
    }
    assert!(parsed > 50);
}

#[test]
fn a_damaged_memo_never_gives_a_route_on_an_older_epoch() {
    let mut story = Story::with(&[(10, None)], |rules| rules.memos = true);
    story.want_each(&["w2", "w2.a"]);
    story.command(Verb::Pause);
    let (world, epoch) = (story.world.clone(), story.state().epoch);
    let (memo, mut restored) = (serde_json::to_vec(&story.state().memo()).unwrap(), 0);
    for memo in damaged(&memo, &WORDS, 1).take(3000).flat_map(String::from_utf8) {
        story.world = world.clone();
        story.world.status = Default::default();
        // One decision takes the lead, the next restores the memo, and the third acts on it.
        for _ in 0..3 {
            story.report(|state, pod| {
                pod.report.term = pod.report.term.max(state.term);
                pod.report.sequence = state.revision;
                pod.report.memo.clone_from(&memo);
            });
        }
        if story.state().route.is_some() {
            assert!(story.state().epoch >= epoch, "{memo}");
            restored += 1;
        }
    }
    assert!(restored > 100, "{restored}");
}
