//! Starting from another run, every checkpoint at once, aliases and write-once keys.

use crate::harness::proxy::Fault;
use crate::harness::saves::save;
use crate::harness::{STATE, Site, eventually, name, on_each_server};

on_each_server!(
    init_from_fills_an_empty_run_and_only_reads_the_source,
    an_alias_is_a_full_copy_that_follows_the_newest_commit
);

const POLICIES: &str = r#"--layout {"checkpoint":"p-{step}.dill"}"#;

fn init_from_fills_an_empty_run_and_only_reads_the_source(site: Site) {
    (1..=3).for_each(|number| site.put_foreign(number));
    site.put(".finished", "");
    let line = |dir: &str, choice: &str| {
        format!("publish {dir} s3://bucket/new --init-from {} --init-checkpoint {choice}", site.url)
    };
    site.fails(&format!("{} -- touch started", line("trainer", "9_Step-9.ckpt")), 10).said("--init-from");
    site.proxy().spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.key.ends_with(".meta"));
    site.fails(&format!("{} -- touch started", line("trainer", &name(2))), 13);
    assert!(!site.dir("").has("started"));
    site.proxy().heal();

    let tell = "echo \"$CKPT_SYNC_RESUME_FROM\"; test ! -e trainer/.finished";
    assert!(
        site.run(&format!("{} -- {tell}", line("trainer", &name(2))))
            .out()
            .ends_with(&format!("{}\n", name(2)))
    );
    assert_eq!(site.dir("trainer").current(), Some((2, "foreign".into())));
    assert_eq!(site.proxy().count(|seen| seen.is_write() && !seen.key.starts_with("new/")), 0);
    site.proxy().take();
    site.run(&format!("{} -- true", line("other", &name(3))));
    assert_eq!(site.dir("other").current(), Some((2, "foreign".into())));
    assert_eq!(site.proxy().count(|seen| seen.key.starts_with("run/") || seen.query.contains("run")), 0);
}

#[test]
fn init_from_brings_the_best_along_applies_again_after_a_reset_and_yields_to_prefer_local() {
    let site = Site::directory();
    save(&site.dir("source"), 2, Some(2));
    save(&site.dir("source"), 4, Some(2));
    site.run("push source file://./first");
    let line = |dir: &str| format!("publish {dir} URL --init-from file://./first");
    site.run(&format!("{} -- true", line("trainer")));
    assert_eq!(site.steps(), [4, 2]);
    save(&site.dir("trainer"), 6, None);
    site.run("push trainer URL");
    site.run("reset URL");
    assert_eq!(site.run(&format!("{} -- ls trainer", line("trainer"))).out(), "checkpoint-2\ncheckpoint-4\n");
    assert_eq!(site.steps()[0], 4);

    save(&site.dir("own"), 1, None);
    assert_eq!(
        site.run("publish own file://./third --init-from file://./first --prefer local -- ls own").out(),
        "checkpoint-1\n"
    );
    site.fails(&format!("publish x URL --init-from {}", site.url), 2).said("own URL");
}

#[test]
fn require_empty_refuses_another_run_and_lets_its_own_resume() {
    let site = Site::directory();
    site.put_foreign(1);
    site.fails("publish trainer URL --require-empty -- true", 2).said("already holds a run");
    assert!(site.keys(".ckpt-sync").is_empty());
    site.run("reset URL");
    let sidecar = site.start("publish trainer URL --require-empty --run-id a").ready();
    site.dir("trainer").save(5);
    sidecar.terminate();
    site.run("publish elsewhere URL --require-empty --run-id a -- true");
    site.fails("publish third URL --require-empty --run-id b -- true", 2);
    site.fails("publish elsewhere URL --require-empty -- true", 2);
    site.start("publish elsewhere URL --require-empty").ready().terminate();
}

#[test]
fn follow_all_gets_every_checkpoint_before_finished_and_prunes_none() {
    let site = Site::in_process();
    site.put_foreign(1);
    site.put_foreign(2);
    site.run("pull URL early --all");
    assert!(site.dir("early").version(1).is_ok());
    let (trainer, worker) = (site.dir("trainer"), site.dir("worker"));
    let publisher = site.start("publish trainer URL").ready();
    let follower = site.start("follow URL worker --all --grace 0s --exit-on-finished").ready();
    assert!(worker.version(1).is_ok());
    site.proxy().spoil(Fault::Delay(std::time::Duration::from_millis(100)), |seen| seen.is("PUT", ".meta"));
    (3..=8).for_each(|number| trainer.save(number));
    site.run("flush trainer --finish");
    follower.exits(0);
    assert!((1..=8).all(|number| worker.version(number).is_ok()) && worker.text(STATE) == name(8));
    publisher.terminate();
    site.run("publish resumed URL --all -- true");
    assert!((1..=8).all(|number| site.dir("resumed").version(number).is_ok()));
    site.run("pull URL few --all --keep 2");
    assert_eq!((1..=8).filter(|number| site.dir("few").version(*number).is_ok()).collect::<Vec<_>>(), [7, 8]);
}

fn an_alias_is_a_full_copy_that_follows_the_newest_commit(site: Site) {
    let trainer = site.dir("trainer");
    let push = format!("push trainer URL {POLICIES} --alias latest.dill --bulletin {}board", site.url);
    for number in 1..=2 {
        trainer.write(&format!("p-{number}.dill"), format!("policy {number}"));
        site.run(&push);
        assert_eq!(site.text("latest.dill"), format!("policy {number}"));
    }
    assert_eq!(site.text("board/run_model_latest.dill.txt"), "run/model/latest.dill");
    assert_eq!(site.proxy().count(|seen| seen.is("PUT", "/latest.dill") && seen.bytes == 0), 2);
    site.put("latest.dill", "policy 9");
    site.fails("verify URL", 12);
    site.run("rollback URL p-1.dill");
    assert_eq!(
        (site.text("latest.dill"), site.pulled().text("latest.dill")),
        ("policy 1".into(), "policy 1".into())
    );
    site.run("prune URL --keep 1 --keep-abandoned 0s --grace 0s");
    let commits = site.listed("id");
    site.run(&format!("publish fresh URL {POLICIES} --alias latest.dill -- echo own >fresh/latest.dill"));
    assert_eq!(
        (site.listed("id"), site.text("latest.dill"), site.dir("fresh").text("p-1.dill")),
        (commits, "policy 1".into(), "policy 1".into())
    );
    site.fails("push trainer URL --bulletin s3://bucket/b", 2).said("need an alias");
}

#[test]
fn a_write_once_checkpoint_is_not_saved_again_with_other_bytes() {
    let site = Site::directory();
    let (trainer, publisher) = (
        site.dir("trainer"),
        site.start(&format!("publish trainer URL {POLICIES} --write-once *.dill")).ready(),
    );
    for _ in 0..2 {
        trainer.write("p-1.dill", "one");
        site.run("flush trainer");
    }
    trainer.write("p-1.dill", "two");
    eventually("the flush is refused", || site.start("flush trainer").code() == 2);
    publisher.await_log("is write-once");
    trainer.write("p-2.dill", "two");
    site.run("flush trainer");
    assert_eq!((site.text("p-1.dill"), site.steps()), ("one".into(), vec![2, 1]));
}

#[test]
fn a_bulletin_that_is_refused_raises_the_alarm_and_holds_back_no_commit() {
    let site = Site::in_process();
    site.proxy().spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.key.starts_with("board/"));
    let publisher = site.start("publish trainer URL --alias latest --bulletin s3://bucket/board").ready();
    for number in 1..=2 {
        site.dir("trainer").save(number);
        site.run("flush trainer").said("cannot post the bulletin");
    }
    assert!(site.steps() == [2, 1] && site.has(".ready") && !site.has(".lock"));
    site.proxy().heal();
    site.dir("trainer").save(3);
    publisher.await_log("the alarm is over");
}
