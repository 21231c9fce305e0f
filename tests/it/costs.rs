//! The requests and bytes that a store bills for.

use crate::harness::proxy::Seen;
use crate::harness::trainer::content;
use crate::harness::{MIB, STATE, Site, eventually, name, on_each_server};

on_each_server!(a_hard_link_and_a_copy_cross_the_link_once);

fn is_listing(seen: &Seen) -> bool {
    seen.query.contains("list-type")
}

#[test]
#[ignore = "needs MinIO"]
fn a_large_file_has_parts_of_several_blocks_which_are_still_reused() {
    let (site, mut bytes) = (Site::minio(), crate::harness::weights::noise(1, 401 * MIB));
    let save = |number, bytes: &[u8]| {
        site.dir("trainer").write(&format!("{}.data", name(number)), bytes);
        site.dir("trainer").write(STATE, name(number));
        site.run("push trainer URL");
        let parts = site.proxy().take().into_iter().filter(|seen| seen.query.contains("partNumber"));
        parts.map(|seen| seen.bytes / MIB).collect::<Vec<_>>()
    };
    let parts = save(1, &bytes);
    assert_eq!((parts.len(), parts.iter().max()), (41, Some(&10)));
    bytes[16 * MIB] ^= 1;
    assert_eq!(save(2, &bytes).iter().sum::<usize>(), 10);
    assert!(site.pulled().read(&format!("{}.data", name(2))) == Some(bytes));
}

fn a_hard_link_and_a_copy_cross_the_link_once(site: Site) {
    let (trainer, path) = (site.dir("trainer"), |suffix| format!("{}.{suffix}", name(1)));
    let same = content("same", 6 * MIB);
    let mut alike = same.clone();
    alike[100_000] ^= 1;
    [("a", &same), ("copy", &same), ("alike", &alike)]
        .into_iter()
        .for_each(|(suffix, bytes)| trainer.write(&path(suffix), bytes));
    std::fs::hard_link(trainer.path(&path("a")), trainer.path(&path("link"))).unwrap();
    trainer.write(STATE, name(1));
    site.run("push trainer URL");
    // Of the file that is only alike, the first block goes up.
    assert_eq!(site.proxy().take().iter().map(|seen| seen.bytes).sum::<usize>() / MIB, 6 + 5);
    let worker = site.pulled();
    assert_eq!(site.proxy().count(|seen| seen.method == "GET" && seen.key.contains(&name(1))), 2 + 2);
    for suffix in ["a", "copy", "alike", "link"] {
        let saved = trainer.read(&path(suffix));
        assert!(worker.read(&path(suffix)) == saved && site.get(&path(suffix)) == saved, "{suffix}");
    }
}

#[test]
fn a_follower_gets_each_writers_side_files_without_a_listing() {
    let site = Site::in_process();
    let (trainer, worker) = (site.push([1]), site.dir("worker"));
    let follower = site.start("follow URL worker --side-interval 100ms").ready();
    let rounds = |count| {
        let reads = || site.proxy().count(|seen| seen.is("GET", "changes.json"));
        let before = reads();
        eventually("the follower has made its rounds", || reads() >= before + count);
    };
    rounds(3);
    for (dir, flags) in [(&trainer, "trainer URL"), (&site.dir("evaluator"), "evaluator URL --layout none")] {
        let log = format!("{}.log", flags.split(' ').next().unwrap());
        dir.write(&log, "a line\n");
        follower.signal(nix::sys::signal::Signal::SIGSTOP);
        site.run(&format!("push {flags}"));
        site.proxy().take();
        follower.signal(nix::sys::signal::Signal::SIGCONT);
        eventually("the log arrives", || worker.read(&log).is_some());
        rounds(25);
        assert_eq!(site.proxy().count(is_listing), 0);
    }
}

#[test]
fn a_follower_lists_once_if_the_list_of_changes_is_damaged() {
    let site = Site::in_process();
    site.push([1]);
    let _follower = site.start("follow URL worker --side-interval 100ms").ready();
    site.put("notes.txt", "of another program");
    site.put(".ckpt-sync/side/changes.json", "{");
    eventually("the note arrives", || site.dir("worker").read("notes.txt").is_some());
}
