//! The trainer writes over its newest folder, which followers have as a delta, before that has its full copy.

use crate::harness::proxy::{Fault, Gate};
use crate::harness::weights::{noise, nudge, tensors};
use crate::harness::{MIB, Process, Site, eventually};

fn model(step: u64) -> String {
    format!("checkpoint-{step}/model.safetensors")
}

fn weights(version: u64) -> Vec<u8> {
    tensors("", &nudge(&noise(0, MIB), version, 1))
}

fn save(site: &Site, step: u64, version: u64) {
    site.dir("trainer").write(&model(step), weights(version));
    site.dir("trainer")
        .write(&format!("checkpoint-{step}/trainer_state.json"), format!(r#"{{"v": {version}}}"#));
}

fn begin_rewrite(site: &Site) {
    site.dir("trainer").write(&model(4), &weights(9)[..MIB / 2]);
}

fn await_uploads(site: &Site, step: u64, count: usize) {
    eventually("the upload begins", || site.proxy().count(|seen| seen.is("PUT", &model(step))) >= count);
}

/// Steps 3 and 4 are deltas, and 4 is half rewritten. The full upload of 3 waits at the first gate, and any of 4 at the second.
fn torn() -> (Site, Process, [Gate; 2]) {
    let (site, gates) = (Site::in_process(), [Gate::new(), Gate::new(), Gate::new()]);
    save(&site, 1, 1);
    site.run("push trainer URL");
    let held = gates.clone();
    site.proxy().rule(move |seen| {
        let gate = held.iter().zip(2..).find(|(_, step)| seen.is("PUT", &model(*step)));
        gate.map_or(Fault::None, |(gate, _)| Fault::Hold(gate.clone()))
    });
    let publisher = site.start("publish trainer URL --delta --stall-timeout 5m").ready();
    for step in 2..=4 {
        save(&site, step, step);
        publisher.await_log(&format!("committed \"checkpoint-{step}\" as a delta"));
        await_uploads(&site, 2, 1);
    }
    begin_rewrite(&site);
    let [second, third, fourth] = gates;
    second.cancel();
    await_uploads(&site, 3, 1);
    (site, publisher, [third, fourth])
}

#[test]
fn followers_do_not_go_back_if_the_rewrite_ends_before_the_upload_of_the_folder_before() {
    let (site, publisher, [_third, fourth]) = torn();
    save(&site, 4, 5);
    fourth.cancel();
    eventually("step 4 has its full copy", || site.status()["step"] == 4);
    site.run("pull URL worker");
    assert!(site.dir("worker").read(&model(4)) == Some(weights(5)));
    assert!(!publisher.log().contains("withdrawing"));
}

#[test]
fn the_last_whole_save_is_committed_with_a_warning_if_the_rewrite_never_ends() {
    let (site, publisher, [third, _fourth]) = torn();
    third.cancel();
    publisher.await_log("withdrawing \"checkpoint-4\", which reached the bucket only as a delta");
    site.run("pull URL worker");
    assert_eq!(site.steps(), [3, 2, 1]);
    assert!(site.dir("worker").read(&model(3)) == Some(weights(3)));
}
