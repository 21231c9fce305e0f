//! A local disk that fills up, hangs, loses events, or loses the directory.

use std::fs;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use crate::harness::{BINARY, Dir, MIB, Process, Site, eventually, name, on_each_server};

on_each_server!(
    a_checkpoint_is_found_after_the_event_queue_overflows,
    a_directory_that_is_deleted_and_made_again_carries_on
);

fn a_checkpoint_is_found_after_the_event_queue_overflows(site: Site) {
    let (trainer, publisher) = (site.push([1]), site.start("publish trainer URL --scan 1h").ready());
    site.run("flush trainer");
    publisher.signal(Signal::SIGSTOP);
    let queue: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    // Each round is at least a create and a delete, so the save's own events are all dropped.
    for _ in 0..=queue / 2 {
        trainer.write("noise", "");
        trainer.remove("noise");
    }
    trainer.save(2);
    publisher.signal(Signal::SIGCONT);
    publisher.await_log(&format!("committed \"{}\"", name(2)));
    trainer.save(3);
    publisher.await_log(&format!("committed \"{}\"", name(3)));
}

fn a_directory_that_is_deleted_and_made_again_carries_on(site: Site) {
    let (trainer, worker) = (site.push([1]), site.dir("worker"));
    let (_publisher, follower) =
        (site.start("publish trainer URL --scan 200ms").ready(), site.start("follow URL worker").ready());
    site.run("flush trainer");
    for dir in [&trainer, &worker] {
        // The daemon may make its state directory again while the rest is being deleted.
        eventually("it is deleted", || fs::remove_dir_all(&dir.0).is_ok());
        fs::create_dir(&dir.0).unwrap();
    }
    worker.await_checkpoint(1);
    follower.said("made anew");
    assert_eq!(site.plain(), Some((1, "first".into())));
    trainer.save(2);
    worker.await_checkpoint(2);
    eventually("flush works again", || site.start("flush trainer").code() == 0);
    assert_eq!(site.steps(), [2, 1]);
}

#[test]
#[ignore = "needs MinIO, and user and mount namespaces"]
fn a_follower_with_a_full_disk_keeps_what_it_has_and_catches_up() {
    let site = Site::minio();
    let trainer = site.push([1]);
    fs::create_dir(site.dir("small").0).unwrap();
    let mut command = site.program("unshare");
    let script = "mount -t tmpfs -o size=8m tmpfs small && echo $$ && exec \"$0\" follow \"$1\" small/worker --poll 50ms";
    command.args(["--map-root-user", "--mount", "sh", "-c", script, BINARY, &site.url]);
    let follower = Process::start(command).ready();
    let disk = Dir(format!("/proc/{}/cwd/small", follower.out().trim()).into());
    let worker = Dir(disk.path("worker"));
    disk.write("ballast", vec![0; 6 * MIB]);
    trainer.save_as(2, "first", 4 * MIB);
    site.run("push trainer URL");
    follower.await_log("needs 4.0 MiB").said(&name(2));
    assert_eq!((worker.current(), worker.names().len()), (Some((1, "first".into())), 4));
    disk.remove("ballast");
    worker.await_checkpoint(2);
}

/// A publisher and a follower in one process, on prefixes of their own.
fn start_two_syncs(site: &Site) -> Process {
    site.push([1]);
    let publish = format!("{{publish: hung, url: {}-other}}", site.url);
    let follow = format!("{{follow: worker, url: {}}}", site.url);
    site.dir("").write("syncs.yaml", format!("stuck_after: 2s\nsyncs: [{publish}, {follow}]"));
    site.start("run -c syncs.yaml").ready()
}

fn assert_that_the_follower_goes_on_and_sigterm_ends_both(site: &Site, daemon: Process) {
    site.push([2]);
    site.dir("worker").await_checkpoint(2);
    daemon.signal(Signal::SIGTERM);
    daemon.exits(14).said("stuck");
}

#[test]
fn a_write_that_hangs_under_one_sync_stops_neither_another_nor_sigterm() {
    let site = Site::directory();
    let daemon = start_two_syncs(&site);
    // To open a pipe that nobody reads is to hang, as on a dead mount.
    nix::unistd::mkfifo(&site.dir("hung").path(".ckpt-sync/state.new"), Mode::S_IRWXU).unwrap();
    site.dir("hung").save(1);
    assert_that_the_follower_goes_on_and_sigterm_ends_both(&site, daemon);
}

#[test]
#[ignore = "needs root, and bindfs"]
fn a_mount_that_hangs_under_one_sync_stops_neither_another_nor_sigterm() {
    let site = Site::directory();
    let bindfs = site.mount_fuse("hung");
    let daemon = start_two_syncs(&site);
    bindfs.signal(Signal::SIGSTOP);
    assert_that_the_follower_goes_on_and_sigterm_ends_both(&site, daemon);
    bindfs.signal(Signal::SIGCONT);
    bindfs.terminate();
}
