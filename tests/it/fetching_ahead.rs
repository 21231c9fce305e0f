//! A follower downloads the finished files of an upload, and installs none of them before the commit.

use crate::harness::model::{self, SHARDS};
use crate::harness::proxy::{Fault, Gate, Seen};
use crate::harness::{MIB, Process, Site, eventually};

/// Large enough for the publisher to list it while the other is still to come.
const SHARD: usize = 9 * MIB;

fn reads_first_shard(seen: &Seen) -> bool {
    seen.is("GET", &format!("checkpoint-2/{}", SHARDS[0]))
}

fn staged_bytes(site: &Site) -> usize {
    let files = std::fs::read_dir(site.dir("worker").path(".ckpt-sync/staging")).unwrap().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len() as usize).sum()
}

/// The follower and a push of step 2, once the first shard has been fetched while the second is held up.
fn start(site: &Site, gate: &Gate) -> (Process, Process) {
    site.push_models([1]);
    let follower = site.start("follow URL worker --link current --listen 127.0.0.1:0");
    site.await_model("worker", 1);
    let downloaded = || follower.metric("downloaded_bytes_total", "").unwrap() as usize;
    let before = downloaded();
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("POST", SHARDS[1]));
    model::save_as(&site.dir("trainer"), "checkpoint-2", 2, SHARD);
    let push = site.start("push trainer URL --lease-ttl 3s");
    eventually("the first shard is fetched", || downloaded() >= before + SHARD);
    assert!(!site.dir("worker").path("checkpoint-2").exists());
    assert_eq!(model::step_in(&site.dir("worker").path("current")), Some(1));
    (follower, push)
}

#[test]
fn a_file_that_was_fetched_ahead_is_not_fetched_again() {
    let (site, gate) = (Site::in_process(), Gate::new());
    let (_follower, push) = start(&site, &gate);
    gate.cancel();
    push.exits(0);
    site.await_model("worker", 2);
    assert_eq!(site.proxy().count(reads_first_shard), 2);
    assert!(site.keys(".ckpt-sync/objects/").iter().all(|key| !key.contains("-sent-")));
}

#[test]
fn the_files_of_an_upload_that_died_are_never_installed() {
    let (site, gate) = (Site::in_process(), Gate::new());
    let (_follower, push) = start(&site, &gate);
    drop(push);
    site.proxy().heal();
    // Other bytes under the same names.
    model::save_as(&site.dir("trainer"), "checkpoint-2", 3, SHARD);
    site.run("push trainer URL");
    site.await_model("worker", 3);
    eventually("staging is empty", || staged_bytes(&site) == 0);
    site.run("prune URL");
    assert!(site.keys(".ckpt-sync/objects/").iter().all(|key| !key.contains("-sent-")));
}

#[test]
fn a_file_that_is_spoiled_in_staging_is_fetched_again() {
    let (site, gate) = (Site::in_process(), Gate::new());
    let (_follower, push) = start(&site, &gate);
    for file in std::fs::read_dir(site.dir("worker").path(".ckpt-sync/staging")).unwrap().flatten() {
        std::fs::write(file.path(), vec![7; SHARD]).unwrap();
    }
    gate.cancel();
    push.exits(0);
    site.await_model("worker", 2);
}
