//! One writer, among real processes.

use nix::sys::signal::Signal;

use crate::harness::proxy::{Fault, Gate};
use crate::harness::{Process, Site, eventually, name};

fn one_of_eight_publishers_gets_the_lease(site: Site) {
    let mut publishers: Vec<_> =
        (0..8).map(|n| (n, site.start(&format!("publish t{n} URL --lease-ttl 1m")))).collect();
    let is_ready = |publisher: &Process| publisher.log().contains("INFO ready");
    eventually("each has the lease or waits", || {
        publishers.iter().all(|(_, p)| is_ready(p) || p.log().contains("waiting for the lease"))
    });
    for number in 1..=8 {
        eventually("one is ready", || publishers.iter().any(|(_, publisher)| is_ready(publisher)));
        let (n, holder) =
            publishers.remove(publishers.iter().position(|(_, publisher)| is_ready(publisher)).unwrap());
        let dir = site.dir(&format!("t{n}"));
        assert_eq!(dir.current().map(|(number, _)| number), (number > 1).then(|| number - 1));
        dir.save(number);
        site.run(&format!("flush t{n}"));
        assert!(!publishers.iter().any(|(_, publisher)| is_ready(publisher)), "two hold the lease");
        holder.terminate();
    }
    assert_eq!(site.steps(), [8, 7, 6, 5, 4, 3, 2, 1]);
}

#[test]
fn eight_publishers_take_turns_on_a_directory_store() {
    one_of_eight_publishers_gets_the_lease(Site::directory());
}

#[test]
#[ignore = "needs MinIO"]
fn eight_publishers_take_turns_on_minio() {
    one_of_eight_publishers_gets_the_lease(Site::minio());
}

#[test]
fn one_shot_commands_exit_11_under_a_live_lease_and_take_over_a_dead_one() {
    let site = Site::directory();
    site.push([1]);
    let publisher = site.start("publish other URL --lease-ttl 2s").ready();
    for line in ["push trainer URL", "rollback URL last", "reset URL", "prune URL", "unlock URL"] {
        site.fails(line, 11).said("holds the lease");
    }
    drop(publisher);
    site.put(".lock", "");
    site.run("unlock URL").said("taking over");
    assert!(!site.has(".lock"));
}

#[test]
#[ignore = "needs MinIO"]
fn a_publisher_stopped_past_its_lease_damages_nothing_when_it_wakes() {
    for stopped_at in [".index", ".json", "/head"] {
        let (site, gate) = (Site::minio(), Gate::new());
        site.push([4]);
        let old = site.start("publish trainer URL --lease-ttl 2s -- exec sleep 600").ready();
        site.run("flush trainer");
        // Everything that it sends from that request on lands only after the takeover.
        let (held, mut has_begun, mut is_holding) = (gate.clone(), false, false);
        let stopped = Gate::new();
        let signal = stopped.clone();
        site.proxy().rule(move |seen| {
            has_begun |= seen.key.contains(&name(5));
            is_holding |= has_begun && seen.is("PUT", stopped_at);
            if !is_holding {
                return Fault::None;
            }
            signal.cancel();
            Fault::Hold(held.clone())
        });
        site.dir("trainer").save_as(5, "old", 1000);
        eventually("it gets there", || stopped.is_cancelled());
        old.signal(Signal::SIGSTOP);
        std::thread::sleep(std::time::Duration::from_millis(200));
        site.proxy().heal();

        let new = site.start("publish new URL").ready();
        site.dir("new").save_as(5, "new", 1000);
        site.run("flush new");
        gate.cancel();
        old.signal(Signal::SIGCONT);
        old.exits(11).said("taken over").said("stopping the command");
        assert_eq!(site.pulled().current(), Some((5, "new".into())), "{stopped_at}");
        new.terminate();
        assert_eq!((site.steps(), site.plain()), (vec![5, 4], Some((5, "new".into()))));
        site.run("verify URL");
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_proxy_that_strips_conditions_is_found_out_at_the_start() {
    let site = Site::minio();
    let (server, trainer) = (site.server(), site.dir("trainer"));
    trainer.save(1);
    let conditions: fn(&mut hyper::HeaderMap) =
        |headers| drop(["if-match", "if-none-match"].map(|name| headers.remove(name)));
    site.proxy().spoil(Fault::Rewrite(conditions), |seen| seen.is_write());
    site.fails("push trainer URL", 13).said("refuses a conditional one").said("--single-writer");

    // A proxy that signs for itself hides what it has done. A public bucket stands in for that.
    let policy = r#"{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Principal":"*","Action":"s3:*","Resource":"arn:aws:s3:::bucket/*"}]}"#;
    server
        .runtime
        .block_on(
            server
                .client()
                .put_bucket_policy()
                .bucket(server.bucket)
                .policy(policy.replace(":::bucket", &format!(":::{}", server.bucket)))
                .send(),
        )
        .unwrap();
    let without_if_match: fn(&mut hyper::HeaderMap) =
        |headers| drop(["if-match", "authorization"].map(|name| headers.remove(name)));
    let without_either: fn(&mut hyper::HeaderMap) =
        |headers| drop(["if-match", "if-none-match", "authorization"].map(|name| headers.remove(name)));
    for (rewrite, fault) in
        [(without_if_match, "ignores If-Match"), (without_either, "ignores If-None-Match")]
    {
        site.proxy().spoil(Fault::Rewrite(rewrite), |seen| seen.method == "PUT");
        site.fails("publish trainer URL -- touch started", 13).said(fault);
        // The first head is created beside the test of If-Match, since it needs only the other condition.
        assert!(site.keys("").iter().all(|key| key == ".ckpt-sync/head") && !site.dir("").has("started"));
        assert!(!site.text(".ckpt-sync/head").contains("ttl_ms"), "the lease is still held");
    }
    site.run("push trainer URL --single-writer");
    trainer.save_as(1, "second", 1000);
    site.proxy().spoil(Fault::Rewrite(conditions), |seen| seen.is_write());
    site.run("push trainer URL --single-writer");
    assert_eq!(site.plain(), Some((1, "second".into())));
}
