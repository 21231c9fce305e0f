//! Attachments, an evaluator's best, a shared lock, and old runs.

use crate::harness::proxy::{Fault, Gate};
use crate::harness::{STATE, Site, assert_order, eventually, name};

fn evaluate(site: &Site, best: u64, last: u64) {
    let entry = |number| format!(r#"{{"name": "{}", "avg_eval_metric": NaN}}"#, name(number));
    let json =
        format!("\u{FEFF}{{\"best_checkpoint\": {}, \"last_checkpoint\": {}}}\r\n", entry(best), entry(last));
    site.put("deepracer_checkpoints.json", json);
}

#[test]
fn a_frozen_graph_travels_and_is_pruned_with_its_checkpoint_however_late_it_comes() {
    let site = Site::directory();
    let line = |node: &str| {
        format!("publish {node}/agent URL --attach ../frozen/model_{{step}}.pb --keep 2 --grace 0s")
    };
    let (trainer, frozen, publisher) =
        (site.dir("a/agent"), site.dir("a/frozen"), site.start(&line("a")).ready());
    frozen.write("model_1.pb", "graph 1");
    for number in 1..=3 {
        trainer.save(number);
        site.run("flush a/agent");
    }
    assert!(site.steps() == [3, 2] && !site.has("model_2.pb"));
    [2, 3].iter().for_each(|number| frozen.write(&format!("model_{number}.pb"), format!("graph {number}")));
    site.run("flush a/agent");
    publisher.terminate();
    assert_eq!(
        (site.keys("model_"), site.steps()),
        (vec!["model_2.pb".into(), "model_3.pb".into()], vec![3, 2])
    );
    site.run("verify URL");
    site.run(&format!("pull URL older --checkpoint {}", name(2)));
    assert!(site.dir("older").text("model_2.pb") == "graph 2" && !site.dir("older").has("model_3.pb"));

    let commits = site.listed("id");
    assert_eq!(site.run(&format!("{} -- cat b/frozen/model_3.pb", line("b"))).out(), "graph 3");
    site.run(&format!("{} -- true", line("a")));
    assert_eq!(site.listed("id"), commits);
}

#[test]
fn a_second_checkpoint_of_one_number_leaves_the_first_its_graph() {
    let site = Site::directory();
    site.dir("trainer").write("model_2.pb", "first");
    site.push([1, 2]);
    site.run(&format!("rollback URL {}", name(1)));
    let _publisher = site.start("publish other URL").ready();
    let other = site.dir("other");
    other.write("model_2.pb", "second");
    other.write_files("2_Step-222.ckpt", "second", 10);
    other.write(STATE, "2_Step-222.ckpt");
    site.run("flush other");
    site.run(&format!("pull URL old --checkpoint {}", name(2)));
    assert_eq!(
        (site.text("model_2.pb"), site.dir("old").text("model_2.pb")),
        ("second".into(), "first".into())
    );
}

#[test]
fn the_evaluators_object_names_best_and_last_and_protects_the_best() {
    let site = Site::directory();
    site.push(1..=4);
    evaluate(&site, 1, 3);
    let pulled = |flag: &str| {
        site.run(&format!("pull URL d{} {flag} --json", fastrand::u64(..))).json()["installed"]["step"]
            .clone()
    };
    assert_eq!(["--checkpoint best", "--checkpoint last", ""].map(pulled), [1, 3, 4]);
    site.run("prune URL --keep 1 --grace 0s");
    assert_eq!(
        (site.steps(), site.listed("kept")[1].to_string()),
        (vec![4, 1], r#"["best","named"]"#.into())
    );
    assert_eq!(pulled("--checkpoint last"), 4);
    site.run("publish fresh URL -- true");
    assert!(site.dir("fresh").version(1).is_ok());

    site.put("deepracer_checkpoints.json", "{\"best_che");
    site.fails("pull URL broken --checkpoint best", 12).said("deepracer_checkpoints.json");
    site.run("prune URL --keep 1 --grace 0s").said("is damaged");
    assert_eq!(site.steps(), [4, 1]);
    evaluate(&site, 2, 4);
    site.fails("pull URL gone --checkpoint best", 10).said("the best checkpoint is gone");
    site.put("scores.json", format!(r#"{{"top": "{}"}}"#, name(1)));
    assert_eq!(pulled("--checkpoint best --best-from scores.json:top"), 1);
}

#[test]
fn a_checkpoint_that_is_named_best_during_its_grace_period_stays() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --keep 1 --grace 5s").ready());
    for number in 1..=2 {
        trainer.save(number);
        site.run("flush trainer");
    }
    eventually("the first is dropped", || site.steps() == [2]);
    evaluate(&site, 1, 1);
    eventually("it is kept again", || site.steps() == [2, 1]);
    assert!(!publisher.terminate().log().contains("pruned"));
    site.run("verify URL");
}

#[test]
fn agents_share_the_first_ones_lock_and_the_last_to_finish_lifts_it() {
    let (site, gate) = (Site::in_process().under("run/"), Gate::new());
    let yaml = format!(
        "lock_url: {0}a\nsyncs:\n- {{publish: a, url: '{0}a'}}\n- {{publish: b, url: '{0}b'}}",
        site.url
    );
    site.dir("").write("sidecar.yaml", yaml);
    let publisher = site.start("run").ready();
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("PUT", &format!("b/{STATE}")));
    site.dir("b").save(1);
    site.proxy().await_request(|seen| seen.is("PUT", &format!("b/{STATE}")));
    site.dir("a").save(1);
    site.await_text(&format!("a/{STATE}"), &name(1));
    site.run("flush a");
    assert!(site.has("a/.lock"));
    gate.cancel();
    site.run("flush b");
    assert_order(
        &site.plain_writes(),
        &["PUT a/.lock", &format!("PUT b/{}.index", name(1)), &format!("PUT a/{STATE}"), "DELETE a/.lock"],
    );
    assert!(!site.has("a/.lock") && !site.has("b/.lock"));

    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", &format!("b/{STATE}")));
    site.dir("b").save(2);
    site.proxy().await_request(|seen| seen.is("PUT", &format!("b/{STATE}")));
    drop(publisher);
    site.proxy().heal();
    assert!(site.has("a/.lock"));
    let _second = site.start(&format!("publish b {0}b --lock-url {0}a", site.url)).ready();
    assert!(!site.has("a/.lock") && site.text(&format!("b/{STATE}")) == name(2));
}

#[test]
fn a_reader_of_another_programs_second_agent_waits_for_the_first_ones_lock() {
    let site = Site::directory();
    site.put_foreign(1);
    site.dir("first").write(".lock", "");
    let pull = site.start("pull URL worker --lock-url file://./first");
    pull.await_log("the .lock at --lock-url");
    site.dir("first").remove(".lock");
    pull.exits(0);
}

#[test]
fn an_old_run_is_pulled_for_either_kind_of_reader() {
    let site = Site::directory();
    site.put_foreign(7);
    site.delete(STATE);
    let pointer =
        |path: &str| format!("model_checkpoint_path: \"{path}\"\nall_model_checkpoint_paths: \"{path}\"\n");
    site.put("checkpoint", pointer(&format!("/opt/ml/checkpoint/{}", name(7))));
    let reader = site.dir("reader");
    site.run("pull URL reader");
    assert_eq!((reader.text("checkpoint"), reader.has(STATE)), (pointer(&name(7)), false));
    site.run("pull URL reader --state-file coach");
    assert!(
        reader.current() == Some((7, "foreign".into())) && !reader.has("checkpoint") && reader.has(".ready")
    );

    site.run(&format!(
        "publish t file://./next --init-from {} --layout coach --state-file coach -- true",
        site.url
    ));
    assert_eq!(site.dir("next").current(), Some((7, "foreign".into())));

    let new = Site::directory();
    new.push([3]);
    new.run("pull URL old-reader --state-file tensorflow");
    assert_eq!(
        (new.dir("old-reader").text("checkpoint"), new.dir("old-reader").has(STATE)),
        (pointer(&name(3)), false)
    );
    new.dir("plain").write("w.pt", "weights");
    new.run("push plain file://./plain-store");
    new.fails("pull file://./plain-store x --state-file coach", 2).said("leave --state-file out");
}

#[test]
fn an_open_graph_holds_no_checkpoint_back_and_one_that_a_crash_cut_short_stays_behind() {
    let site = Site::directory();
    site.dir("next").save(1);
    let script =
        "exec 3>trainer/model_1.pb; echo half >&3; cp -p next/1* next/.coach* trainer; exec sleep 100";
    let publisher = site.start(&format!("publish trainer URL -- {script}"));
    site.await_text(STATE, &name(1));
    publisher.signal(nix::sys::signal::SIGTERM);
    publisher.exits(143).said("may have died in");
    site.run("publish trainer URL -- true");
    assert!(!site.has("model_1.pb"));
    site.run("publish trainer URL -- touch trainer/model_1.pb");
    assert!(site.has("model_1.pb"));
}
