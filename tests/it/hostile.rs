//! Bucket contents that no ckpt-sync wrote. Each gets a clear error, and nothing lands outside the directory.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::{MIB, STATE, Site, name};

fn edit_head(site: &Site, change: impl FnOnce(&mut Value)) {
    let mut head: Value = serde_json::from_slice(&site.get(".ckpt-sync/head").unwrap()).unwrap();
    head.as_object_mut().unwrap().remove("seal");
    change(&mut head);
    site.put(".ckpt-sync/head", head.to_string());
}

/// Replaces the only manifest, and has head vouch for the new one.
fn forge(site: &Site, bytes: &[u8]) {
    site.put(&site.keys(".ckpt-sync/manifests/")[0], bytes);
    edit_head(site, |head| {
        for pointer in ["/newest", "/plain", "/catalog/commits/0"] {
            head.pointer_mut(pointer).unwrap()["manifest_sha256"] = hex::encode(Sha256::digest(bytes)).into();
        }
    });
}

fn file(path: &str) -> Value {
    json!({"path": path, "mode": 0o4777, "mtime_ns": i64::MAX, "kind": "file", "size": 1, "block_size": 1, "sha256": [hex::encode(Sha256::digest("x"))], "at": {"inline": "eA=="}})
}

fn link(path: &str, target: &str) -> Value {
    json!({"path": path, "mode": 0o777, "mtime_ns": i64::MIN, "kind": "symlink", "target": target})
}

fn with(mut entry: Value, field: &str, value: Value) -> Value {
    entry[field] = value;
    entry
}

#[track_caller]
fn is_refused(site: &Site, code: i32, said: &str) {
    for line in ["pull URL box/dir", "publish box/dir URL -- touch started"] {
        site.fails(line, code).said(said);
        assert!(
            site.dir("")
                .names()
                .iter()
                .all(|path| ["store", "trainer"].iter().any(|ours| path.starts_with(ours))
                    || ["box", "box/dir"].contains(&path.as_str()))
        );
    }
}

#[test]
fn a_manifest_that_reaches_outside_or_makes_no_sense_is_refused() {
    let site = Site::directory();
    site.push([1]);
    let original: Value =
        serde_json::from_slice(&site.get(&site.keys(".ckpt-sync/manifests/")[0]).unwrap()).unwrap();
    let manifest =
        |entries: Vec<Value>| with(original.clone(), "entries", entries.into()).to_string().into_bytes();
    let outside = site.dir("escaped").0.display().to_string();
    let cases = [
        (vec![file("../escaped")], "not a plain relative path"),
        (vec![file(&outside)], "not a plain relative path"),
        (vec![link("l", "../..")], "leads out of the directory"),
        (vec![link("l", &outside)], "leads out of the directory"),
        (vec![link("a/up", ".."), link("a/out", "up/..")], "leads out of the directory"),
        (vec![link("l", "."), file("l/x")], "not a directory"),
        (vec![file(".ckpt-sync/state.json")], "reserved name"),
        (vec![file(".finished")], "reserved name"),
        (vec![file("x"), file("x")], "twice"),
        (vec![file(&"n".repeat(256))], "longer than 255"),
        (vec![file(&["n"; 2049].join("/"))], "longer than 4095"),
        (vec![with(file("x"), "size", u64::MAX.into())], "do not cover its size"),
        (vec![with(file("x"), "block_size", 0.into())], "do not cover its size"),
        (vec![with(file("x"), "at", json!({"object": "../../other"}))], "only letters"),
        (vec![with(file("x"), "at", json!({"inline": "eQ=="}))], "SHA-256"),
    ];
    for (entries, said) in cases {
        forge(&site, &manifest(entries));
        is_refused(&site, 12, said);
    }
    for bytes in [b"".as_slice(), b"{\"format\":1", &[b'['; 100_000]] {
        forge(&site, bytes);
        is_refused(&site, 12, "is damaged");
    }
    forge(&site, with(original.clone(), "format", 3.into()).to_string().as_bytes());
    is_refused(&site, 1, "upgrade ckpt-sync");
    let huge = std::fs::File::create(site.dir("store").path(&site.keys(".ckpt-sync/manifests/")[0])).unwrap();
    huge.set_len(513 * MIB as u64).unwrap();
    site.fails("pull URL box/dir", 12).said("larger than 512");

    forge(&site, &manifest(vec![file("x"), link("l", "x")]));
    assert_eq!(site.pulled().text("l"), "x", "the forgery itself is sound");
}

#[test]
fn a_head_that_is_damaged_or_of_a_later_format_is_left_alone() {
    let site = Site::directory();
    site.push([1]);
    let head = String::from_utf8(site.get(".ckpt-sync/head").unwrap()).unwrap();
    let cases = [
        (head.replace("\"format\":1", "\"format\":3"), 1, "upgrade ckpt-sync"),
        (head.replace("\"step\":1", "\"step\":9"), 12, "seal"),
        (head[..head.len() / 2].into(), 12, "is damaged"),
        (String::new(), 12, "is damaged"),
        (" ".repeat(5 * MIB), 12, "larger than 4"),
    ];
    for (text, code, said) in cases {
        site.put(".ckpt-sync/head", &text);
        is_refused(&site, code, said);
        assert!(site.get(".ckpt-sync/head").unwrap() == text.as_bytes());
    }
    site.put(".ckpt-sync/head", head);
    edit_head(&site, |head| head["newest"]["id"] = "../../../trainer/x".into());
    is_refused(&site, 12, "only letters");
}

#[test]
fn another_programs_state_file_cannot_lead_outside_or_be_huge() {
    for (key, text) in [
        (STATE, "../../1_Step-100.ckpt".to_owned()),
        ("checkpoint", "model_checkpoint_path: \"../../x\"".into()),
        (STATE, " ".repeat(5 * MIB)),
    ] {
        let site = Site::directory();
        site.put(key, text);
        is_refused(&site, 12, "To fix");
    }
}

#[test]
fn nothing_is_written_through_a_link_that_is_already_in_the_directory() {
    let site = Site::directory();
    ["sub/w.pt", "top.pt"].iter().for_each(|path| site.dir("trainer").write(path, "weights"));
    site.run("push trainer URL");
    site.dir("outside").write("top.pt", "precious");
    site.dir("worker").write("own", "");
    symlink("../outside", site.dir("worker").path("sub")).unwrap();
    symlink("../outside/top.pt", site.dir("worker").path("top.pt")).unwrap();
    site.run("pull URL worker");
    assert_eq!(
        (site.dir("outside").names(), site.dir("outside").text("top.pt")),
        (vec!["top.pt".to_owned()], "precious".into())
    );
    assert_eq!(site.dir("worker").text("sub/w.pt"), "weights");
}

#[test]
fn oversized_local_input_is_refused_by_name() {
    let site = Site::directory();
    site.dir("").write("sidecar.yaml", "#".repeat(MIB + 1));
    site.fails("check --offline", 2).said("larger than 1 MiB");
    site.dir("trainer").write_files(&name(1), "first", 10);
    site.dir("trainer").write(STATE, " ".repeat(5 * MIB));
    site.fails("push trainer URL", 12).said("larger than 4 MiB");
    site.fails(&format!("ls s3://bucket/{}", "p".repeat(900)), 2).said("longer than 896");
}
