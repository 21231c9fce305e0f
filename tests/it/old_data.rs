//! What format 1 stored must open whole in every later version. The fixture is never written again:
//! `fixtures/format-1/made-by.sh` records how it came to be.

use crate::harness::{Process, STATE, Site};

fn fixture() -> Site {
    let site = Site::directory();
    let mut copy = site.program("cp");
    copy.args(["-R", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/."), "."]);
    Process::start(copy).exits(0);
    for dir in ["trainer", "worker"] {
        let ledger = site.dir(dir).text(".ckpt-sync/state.json");
        site.dir(dir).write(".ckpt-sync/state.json", ledger.replace("file:///tmp/format-1/store", &site.url));
    }
    site
}

#[test]
fn every_commit_of_a_format_1_bucket_is_listed_and_whole() {
    let site = fixture();
    let commits = site.run("ls URL --all --json").json()["commits"].as_array().unwrap().clone();
    let steps: Vec<_> = commits.iter().map(|commit| commit["step"].as_u64().unwrap()).collect();
    assert_eq!(steps, [12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1]);
    assert_eq!(
        [&commits[0]["kept"][0], &commits[9]["kept"][0], &commits[11]["standing"]],
        ["abandoned", "pinned", "adopted"]
    );
    site.run("verify URL");
    for (commit, step) in commits.iter().zip(steps) {
        site.run(&format!("pull URL w{step} --checkpoint {}", commit["id"].as_str().unwrap()));
        let dir = site.dir(&format!("w{step}"));
        assert_eq!(
            dir.text(&format!("{}.weights", dir.text(STATE))),
            format!("{step} {}\n", if step == 11 { "again" } else { "first" })
        );
    }
    site.run(&format!("pull {}-files snapshot", site.url));
    let snapshot = site.dir("snapshot");
    assert_eq!(snapshot.names(), ["empty", "latest", "small.json", "sub", "sub/w.pt"]);
    assert_eq!((snapshot.text("latest"), snapshot.text("small.json")), ("w".repeat(2000), "{}\n".into()));
}

#[test]
fn a_publisher_and_a_follower_carry_on_from_format_1_state_directories() {
    let site = fixture();
    let (trainer, worker) = (site.dir("trainer"), site.dir("worker"));
    // Only the ledger shows that this work descends from the bucket's newest commit.
    trainer.names().iter().for_each(|path| trainer.remove(path));
    trainer.save(13);
    let log = site.run("publish trainer URL --keep 1 --keep-abandoned 0s --grace 0s -- true").log();
    assert_eq!(site.steps(), [13, 3, 1]);
    let log = log + &site.run("follow URL worker --exit-on-finished").log();
    assert!(!log.contains("WARN"), "{log}");
    assert_eq!(worker.current(), Some((13, "first".into())));
    assert_eq!(site.get("model_metadata.json").unwrap(), b"theirs\n");
}
