//! Intel Coach's real S3 store on the other side of the bucket.

use crate::harness::servers::{ACCESS_KEY, SECRET_KEY};
use crate::harness::{MIB, Process, STATE, Site, eventually, name};

/// Coach knows no prefix.
fn bucket_root() -> Site {
    Site::minio().under("")
}

pub fn coach(site: &Site, dir: &str, action: &str) {
    std::fs::create_dir_all(site.dir(dir).0).unwrap();
    let mut command = site.program("python");
    command.envs([("ACCESS_KEY_ID", ACCESS_KEY), ("SECRET_ACCESS_KEY", SECRET_KEY)]);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/coach_peer.py"));
    command
        .arg(site.server().address.to_string())
        .arg(site.server().bucket)
        .arg(site.dir(dir).0)
        .args(action.split(' '));
    Process::start(command).exits(0);
}

fn coach_saves(site: &Site, number: u64, size: usize) {
    site.dir("coach").write_files(&name(number), "coach", size);
    coach(site, "coach", &format!("save {number}"));
}

#[test]
#[ignore = "needs MinIO and Coach"]
fn coach_loads_what_we_publish() {
    let site = bucket_root();
    let (trainer, reader, _publisher) =
        (site.dir("trainer"), site.dir("reader"), site.start("publish trainer URL").ready());
    trainer.save_as(1, "first", 20 * MIB);
    site.run("flush trainer");
    coach(&site, "reader", "load");
    assert_eq!(reader.current(), Some((1, "first".into())));
    assert!(reader.has(".ready") && !reader.has(".finished"));
    trainer.save(2);
    trainer.write(".finished", "");
    site.run("flush trainer");
    coach(&site, "reader", "load");
    assert_eq!(reader.current(), Some((2, "first".into())));
    assert!(reader.has(".finished") && !reader.has(".ckpt-sync"));
    assert_eq!(reader.names(), trainer.names());
}

#[test]
#[ignore = "needs MinIO and Coach"]
fn we_follow_what_coach_saves() {
    let site = bucket_root();
    let (worker, follower) = (site.dir("worker"), site.start("follow URL worker --exit-on-finished"));
    coach_saves(&site, 0, 20 * MIB);
    worker.await_checkpoint(0);
    assert!(!worker.has(".ready"));
    site.dir("coach").write(".ready", "");
    coach(&site, "coach", "save 0");
    eventually(".ready arrives", || worker.has(".ready"));
    coach_saves(&site, 1, 1000);
    worker.await_checkpoint(1);
    site.dir("coach").write(".finished", "");
    coach_saves(&site, 2, 1000);
    follower.exits(0);
    assert_eq!(worker.current(), Some((2, "coach".into())));
    assert!(worker.has(".finished") && site.keys(".ckpt-sync").is_empty());
}

#[test]
#[ignore = "needs MinIO and Coach"]
fn coach_and_we_take_turns_on_one_bucket() {
    let site = bucket_root();
    let (trainer, worker, _follower) =
        (site.dir("trainer"), site.dir("worker"), site.start("follow URL worker"));
    for (theirs, ours) in [(1, 2), (3, 4)] {
        coach_saves(&site, theirs, 1000);
        worker.await_checkpoint(theirs);
        let script =
            format!("test \"$(cat trainer/{STATE})\" = {} && touch started && exec sleep 600", name(theirs));
        let publisher = site.start(&format!("publish trainer URL --keep 1 --grace 0s -- {script}"));
        eventually("the trainer resumes", || site.dir("").has("started"));
        site.dir("").remove("started");
        trainer.save(ours);
        worker.await_checkpoint(ours);
        publisher.signal(nix::sys::signal::SIGTERM);
        publisher.exits(143);
        coach(&site, "reader", "load");
        assert_eq!(site.dir("reader").current(), Some((ours, "first".into())));
    }
    assert!([1, 3].iter().all(|number| site.has(&format!("{}.index", name(*number)))));
}
