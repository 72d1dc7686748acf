//! An export's `scores.json`, which `build` checks the graph against.

use std::fs;

use recogem_build::Checkpoint;
use recogem_engine_cpu::Cpu;
use recogem_measure::scores::ExpectedScores;

/// No model gives a SID a positive log-probability, so every copy must end in an error.
#[test]
fn damaged_scores_are_refused_and_never_pass() {
    let folder = recogem_demo::model::unpack().unwrap();
    let checkpoint = Checkpoint::open(&folder.path().join("v1")).unwrap();
    let graph = checkpoint.import().unwrap();
    let (weights, cpu) = (checkpoint.weights(graph.weights.keys()).unwrap(), Cpu::new());
    let check = |json: &[u8]| {
        let file = folder.path().join("scores.json");
        fs::write(&file, json).unwrap();
        ExpectedScores::read(&file)?.check(&cpu, &graph, weights.clone())
    };
    let json = br#"{"sids":[[0,1,2],[7,7,0]],"requests":[{"inputs":[{"len":2,"ids":[1,2,0,3,4,1],"dense":[]}],"scores":[1.5,2.5]}]}"#;
    assert!(check(json).unwrap_err().to_string().contains("does not reproduce"));
    for json in
        recogem_damage::damaged(json, &["", "0", "9", ",1", "[]", "e99", "4294967295"], 1).take(600)
    {
        assert!(check(&json).is_err(), "{}", String::from_utf8_lossy(&json));
    }
}
