use futures::FutureExt;
use proptest::prelude::*;

use std::ops::Range;

use async_trait::async_trait;

use super::*;
use crate::weights::{pickle, safetensors, suited_to, torch, torch_with, zip};

#[async_trait]
impl FileBytes for &[u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self[range.start as usize..range.end as usize].to_vec())
    }
}

fn facts(name: &str, bytes: &[u8]) -> FileFacts {
    inspect(name, &bytes, &["global_step", "best"]).now_or_never().unwrap().unwrap()
}

fn is_torn(name: &str, bytes: &[u8]) -> bool {
    matches!(facts(name, bytes).shape, Shape::Torn(_) | Shape::Blank)
}

fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (3, 5), }\n";
    let npy = [&b"\x93NUMPY\x01\x00"[..], &[header.len() as u8, 0], header, &[7; 60]].concat();
    let addresses = [0, u64::MAX, 200, 48].map(u64::to_le_bytes).concat();
    let hdf5 = [&b"\x89HDF\r\n\x1a\n\x03\x08\x08\x00"[..], &addresses, &[1; 156]].concat();
    let named = ["a.pt", "a.json", "a.pkl", ".metadata"].map(|name| (name, suited_to(name, 7)));
    let nested = zip(&[("policy.pth", &torch(1)), ("notes", b"more")]);
    [("a.npy", npy), ("a.h5", hdf5), ("a.zip", nested), ("a.safetensors", safetensors(1))]
        .into_iter()
        .chain(named)
        .collect()
}

#[test]
fn a_whole_file_passes_and_every_start_of_it_is_torn() {
    for (name, bytes) in samples() {
        assert_eq!(facts(name, &bytes).shape, Shape::Whole, "{name}");
        // A byte or so of a length or a pickle could be the start of anything.
        for end in (0..bytes.len()).filter(|end| *end == 0 || *end >= 8) {
            assert!(is_torn(name, &bytes[..end]), "{name} cut at {end} of {}", bytes.len());
        }
    }
}

#[test]
fn a_valid_zip_that_an_exception_closed_early_is_torn() {
    for stored in [0, 1] {
        assert!(is_torn("ckpt.pt", &torch_with(1, &[], stored)));
    }
    assert!(is_torn("ckpt.pt", &zip(&[("ckpt/version", b"3"), ("ckpt/.data/serialization_id", b"1")])));
    assert!(is_torn("model.keras", &zip(&[("metadata.json", b"{}"), ("config.json", b"{}")])));
    assert!(is_torn("model.zip", &zip(&[("data", b"{}"), ("pytorch_variables.pth", &torch(1))])));
}

#[test]
fn a_zip_with_a_directory_beyond_the_first_read_is_read_to_its_start() {
    let names: Vec<_> = (0..4000).map(|index| format!("a-long-name-for-an-array-{index}.npy")).collect();
    let bytes = zip(&names.iter().map(|name| (name.as_str(), &b"x"[..])).collect::<Vec<_>>());
    assert_eq!(facts("a.npz", &bytes).shape, Shape::Whole);
}

#[test]
fn what_is_not_of_its_extensions_format_is_not_judged() {
    for name in ["a.pt", "a.bin", "a.safetensors", "a.json", "a.npy", "a.pkl", "a.h5", "a.txt"] {
        assert_eq!(facts(name, b"some other program's bytes").shape, Shape::Unknown, "{name}");
    }
    assert_eq!(facts("log.json", b"\xEF\xBB\xBF{\"a\": 1}\r\n{\"a\": -Infinity}\r\n").shape, Shape::Whole);
    assert_eq!(facts("tokens.bin", &[0; 500]).shape, Shape::Unknown);
    assert_eq!(facts("model.safetensors", &[0; 500]).shape, Shape::Blank);
}

#[test]
fn fields_and_listed_files_are_read_without_running_anything() {
    let fields = facts("a.ckpt", &torch_with(70_000, &[("best", ""), ("best", "/run/b.ckpt")], 2)).fields;
    assert_eq!((fields["global_step"].as_str(), fields["best"].as_str()), ("70000", "/run/b.ckpt"));
    assert_eq!(facts("a.json", br#"{"best": "out/c-2", "loss": NaN}"#).fields["best"], "out/c-2");
    let stripped = facts("last.pt", &torch_with(u32::MAX.into(), &[], 2)).fields;
    assert_eq!(stripped.get("global_step").filter(|step| !step.is_empty()), None, "-1 is no step");
    let shards = facts(".metadata", &pickle(&["/run/step-2", "__0_0.distcp", "__1_0.distcp"])).siblings;
    assert_eq!(Vec::from_iter(shards), ["__0_0.distcp", "__1_0.distcp"]);
    let index =
        facts("model.safetensors.index.json", br#"{"weight_map": {"a": "m-1", "b": "m-1", "c": "m-2"}}"#);
    assert_eq!(Vec::from_iter(index.siblings), ["m-1", "m-2"]);
}

proptest! {
    #![proptest_config(crate::properties::seeded())]

    /// The source panics on a read beyond its end.
    #[test]
    fn damaged_bytes_are_read_within_bounds_and_a_file_without_its_end_is_never_whole(
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0), Just(255), any::<u8>()]), 1..6),
    ) {
        for (name, mut bytes) in samples() {
            let half = bytes.len() / 2;
            for (place, byte) in &changes {
                *place.get_mut(&mut bytes) = *byte;
            }
            facts(name, &bytes);
            prop_assert!(name != "a.pt" || facts(name, &bytes[..half]).shape != Shape::Whole);
        }
    }
}
