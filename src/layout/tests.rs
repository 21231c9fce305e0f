use std::collections::BTreeMap;

use async_trait::async_trait;
use futures::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::config::Settings;
use crate::disk::ledger::Ledger;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;

struct Files(Vec<Node>, BTreeMap<String, Vec<u8>>);

#[async_trait]
impl Tree for Files {
    fn nodes(&self) -> &[Node] {
        &self.0
    }

    fn is_local(&self) -> bool {
        false
    }

    async fn read_range(&self, node: &Node, range: std::ops::Range<u64>) -> Result<Vec<u8>> {
        Ok(self.1[node.path.as_str()][range.start as usize..range.end as usize].to_vec())
    }
}

/// `names` are empty files, and `N.*` stands for TensorFlow's three. `state` is a file with its text.
fn look(names: &str, state: Option<(&str, &[u8])>) -> Survey {
    let expand = |name: &str| match name.strip_suffix(".*") {
        Some(stem) => {
            [".data-00000-of-00001", ".index", ".meta"].map(|suffix| format!("{stem}{suffix}")).to_vec()
        }
        None => vec![name.to_owned()],
    };
    let mut files: BTreeMap<_, _> =
        names.split_whitespace().flat_map(expand).map(|name| (name, Vec::new())).collect();
    files.extend(state.map(|(path, bytes)| (path.to_owned(), bytes.to_vec())));
    let node = |(path, bytes): (&String, &Vec<u8>)| {
        let stamp = Stamp { size: bytes.len() as u64, ..Stamp::default() };
        Some(Node::new(RelPath::new(path.as_str()).ok()?, NodeKind::File, 0o644, stamp))
    };
    let tree = Files(files.iter().filter_map(node).collect(), files);
    let rules = Rules::of(&Settings::standard(&[]));
    super::survey(SurveyContext {
        tree: &tree,
        rules,
        ledger: &Ledger::default(),
        memory: &SurveyMemory::default(),
    })
    .now_or_never()
    .unwrap()
    .unwrap()
}

fn coach(names: &str, state: &str) -> Survey {
    look(names, Some((".coach_checkpoint", state.as_bytes())))
}

fn tensorflow(names: &str, state: &str) -> Survey {
    look(names, Some(("checkpoint", state.as_bytes())))
}

fn members(survey: &Survey) -> Vec<&str> {
    survey.current().unwrap().members.iter().map(|node| node.path.as_str()).collect()
}

fn complete(survey: &Survey) -> Vec<&str> {
    survey.checkpoints().filter(|c| c.is_complete()).map(|c| c.name.as_str()).collect()
}

#[test]
fn coach_names_parse_as_coach_parses_them() {
    assert_eq!(names::parse_coach("1_Step-10.ckpt\nmore"), Some(("1_Step-10.ckpt", 1)));
    assert_eq!(names::parse_coach("model.ckpt-7.index"), Some(("model.ckpt-7", 7)));
    for text in ["", "1_Step-10.ck", "model.ckpt", "7.ckpt", ".1_Step-1.ckpt.tmp", "../1_Step-1.ckpt"] {
        assert_eq!(names::parse_coach(text), None, "{text:?}");
    }
}

#[test]
fn a_coach_checkpoint_is_the_files_with_its_name_and_no_others() {
    let names = "1_Step-10.ckpt.* 1_Step-10.ckpt.filters.srs 11_Step-10.ckpt.* 1_Step-10.ckpt.index.tempstate5 checkpoint .lock model_11.pb";
    let expected = [".data-00000-of-00001", ".filters.srs", ".index", ".meta"]
        .map(|suffix| format!("1_Step-10.ckpt{suffix}"));
    assert_eq!(members(&coach(names, "1_Step-10.ckpt")), expected);
}

#[test]
fn only_the_state_file_makes_a_coach_checkpoint_complete() {
    let names = "1_Step-1.ckpt.* 2_Step-2.ckpt.index 3_Step-3.ckpt.* 4_Step-4.ckpt.*";
    assert_eq!(complete(&coach(names, "3_Step-3.ckpt\n")), ["1_Step-1.ckpt", "3_Step-3.ckpt"]);
    assert!(coach(names, "3_Step-3.ckpt").unfinished()[0].why.contains("4_Step-4.ckpt"));
    let rewritten = coach(names, "");
    assert_eq!(complete(&rewritten), ["1_Step-1.ckpt", "3_Step-3.ckpt"]);
    assert!(rewritten.current().is_none());
    for survey in [coach(names, "3_Step-3.ck"), look(names, None)] {
        assert!(complete(&survey).is_empty() && survey.layout() == Some(Layout::Coach));
    }
    assert!(coach(names, "5_Step-5.ckpt").current().is_none());
}

#[test]
fn a_missing_shard_or_index_makes_a_checkpoint_incomplete() {
    let state = "model_checkpoint_path: \"c-1\"";
    for names in ["c-1.index", "c-1.data-00000-of-00001", "c-1.index c-1.data-00001-of-00002"] {
        assert!(tensorflow(names, state).current().is_none(), "{names}");
    }
    assert!(
        tensorflow("c-1.index c-1.data-00000-of-00002 c-1.data-00001-of-00002", state).current().is_some()
    );
}

#[test]
fn an_earlier_checkpoint_that_rotation_has_begun_on_is_incomplete() {
    let survey = tensorflow(
        "c-1.index c-1.meta c-1.x c-2.* c-3.* c-3.x c-4.* c-4.x",
        "model_checkpoint_path: \"c-4\"",
    );
    assert_eq!(complete(&survey), ["c-3", "c-4"]);
}

#[test]
fn ckpt_1_does_not_claim_ckpt_10() {
    let survey =
        tensorflow("ckpt-1.* ckpt-10.* ckpt-1_temp/part-00000", "model_checkpoint_path: \"ckpt-1\"\n");
    assert_eq!(members(&survey), ["ckpt-1.data-00000-of-00001", "ckpt-1.index", "ckpt-1.meta"]);
    assert_eq!(members(&coach("model.ckpt-1.* model.ckpt-10.*", "model.ckpt-1")).len(), 3);
}

#[test]
fn tensorflow_paths_become_relative() {
    let state = |folder: &str| {
        format!(
            "model_checkpoint_path: \"{folder}\\303\\251-2\"\nall_model_checkpoint_paths: \"{folder}\\303\\251-1\"\nlast_preserved_timestamp: 1.5\n"
        )
    };
    for folder in ["", "./", "/old/host/run/", "gs://bucket/run/"] {
        let survey = tensorflow("é-1.* é-2.*", &state(folder));
        assert_eq!(complete(&survey), ["é-1", "é-2"]);
        assert_eq!(String::from_utf8_lossy(&survey.current().unwrap().state[0].bytes), state(""));
    }
}

#[test]
fn auto_takes_the_files_layout_only_for_weights_that_no_other_claims() {
    assert_eq!(look("config.json train.log", None).layout(), None);
    assert_eq!(look("ckpt-1.data-00000-of-00001", None).layout(), Some(Layout::Tensorflow));
    let survey = look("w.pt .lock .ready .finished", Some(("checkpoint", b"\x80 a pickle")));
    let paths: Vec<_> =
        survey.series[0].checkpoints[0].members.iter().map(|node| node.path.as_str()).collect();
    assert_eq!((survey.layout(), paths), (Some(Layout::Files), vec!["checkpoint", "w.pt"]));
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    #[test]
    fn any_state_file_yields_only_safe_names_and_a_pointer_that_reads_the_same(
        text in "(model_checkpoint_path: |all_model_checkpoint_paths: |[\"'\\\\/.\n\r é0-9_-]|\\.\\./|c-1|_Step-|\\.ckpt|\\\\303|\u{FEFF}){0,14}",
        is_coach in any::<bool>(),
    ) {
        let (names, read) = ("c-1.* 1_Step-1.ckpt.*", if is_coach { coach } else { tensorflow });
        for text in [format!("model_checkpoint_path: \"{text}c-1\""), format!("1_Step-1.ckpt{text}"), text] {
            let survey = read(names, &text);
            prop_assert!(survey.checkpoints().all(|checkpoint| RelPath::new(checkpoint.name.as_str()).is_ok()));
            if let Some(current) = survey.current().filter(|current| !current.state.is_empty()) {
                let again = read(names, str::from_utf8(&current.state[0].bytes).unwrap());
                prop_assert_eq!(again.current().map(|checkpoint| &checkpoint.name), Some(&current.name));
            }
        }
    }
}
