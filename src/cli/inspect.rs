//! `ls` and `status`. They need only read access, and never wait for a lock or a lease.

use bytesize::ByteSize;
use serde_json::{Value, json};

use super::once::persist;
use super::output;
use crate::error::Result;
use crate::layout::Checkpoint;
use crate::model::commit::{Commit, Standing};
use crate::model::keys;
use crate::model::retention::{self, Reason};
use crate::model::time::{Timestamp, spoken};
use crate::repo::{Repo, View};

/// The catalog, and the whole checkpoints that another program has written beyond it, newest first.
async fn read(repo: &Repo) -> Result<(View, Vec<Checkpoint>)> {
    persist(repo, async || {
        let foreign = repo.foreign_checkpoints().await?;
        Ok((repo.view_with_best().await?.unwrap_or_default(), foreign))
    })
    .await
}

fn written(checkpoint: &Checkpoint) -> Timestamp {
    Timestamp::from_nanos(checkpoint.members.iter().map(|node| node.stamp.mtime_ns).max().unwrap_or(0))
}

fn describe_foreign(checkpoint: &Checkpoint) -> Value {
    json!({
        "id": null,
        "name": checkpoint.name,
        "step": checkpoint.step,
        "layout": checkpoint.layout.name(),
        "best": checkpoint.best,
        "standing": "foreign",
        "abandoned": false,
        "created": written(checkpoint),
        "files": checkpoint.members.len(),
        "bytes": checkpoint.bytes(),
    })
}

pub fn verdict(commit: &Commit, reasons: &[Reason]) -> String {
    let standing = match commit.standing {
        Standing::Behind => "BEHIND the newest; ",
        Standing::Damaged => "DAMAGED; ",
        Standing::Regular | Standing::Adopted => "",
    };
    let reasons: Vec<_> = reasons.iter().map(Reason::to_string).collect();
    format!("{standing}{}", if reasons.is_empty() { "no rule keeps it".into() } else { reasons.join(", ") })
}

pub async fn ls(repo: &Repo, all: bool) -> Result<u8> {
    let (view, mut foreign) = read(repo).await?;
    foreign.retain(|checkpoint| view.kept().all(|commit| commit.name != checkpoint.name));
    let (mut rows, mut values) =
        (vec![["COMMIT", "NAME", "FILES", "SIZE", "CREATED", "KEPT"].map(String::from)], Vec::new());
    for checkpoint in &foreign {
        let (files, size) = (checkpoint.members.len().to_string(), ByteSize(checkpoint.bytes()).to_string());
        rows.push([
            "-".into(),
            checkpoint.name.clone(),
            files,
            size,
            written(checkpoint).to_string(),
            Reason::Adopted.to_string(),
        ]);
        values.push((describe_foreign(checkpoint), vec![Reason::Adopted]));
    }
    let verdicts = retention::apply(
        &repo.settings.retention.or_recorded(&view.head),
        &view.commits,
        &view.head,
        Timestamp::now(),
    );
    for (commit, reasons) in verdicts.into_iter().filter(|(commit, _)| all || commit.is_current()) {
        let (files, size) = (commit.files.to_string(), ByteSize(commit.bytes).to_string());
        rows.push([
            commit.id.to_string(),
            commit.name.clone(),
            files,
            size,
            commit.created.to_string(),
            verdict(commit, &reasons),
        ]);
        values.push((output::commit(commit), reasons));
    }
    let with_reasons = |(mut value, reasons): (Value, Vec<Reason>)| {
        value["kept"] = json!(reasons);
        value
    };
    if values.is_empty() {
        tracing::info!("{} holds no checkpoint", repo.url());
        rows.clear();
    }
    output::print(
        &repo.settings,
        json!({ "commits": values.into_iter().map(with_reasons).collect::<Vec<_>>() }),
        output::table(rows),
    )?;
    view.gap.map_or(Ok(0), |gap| Err(gap.context("older commits cannot be listed")))
}

pub async fn status(repo: &Repo) -> Result<u8> {
    let (view, foreign) = read(repo).await?;
    let markers = persist(repo, async || {
        let mut markers = [None; 3];
        for (marker, key) in markers.iter_mut().zip(keys::MARKERS) {
            *marker = repo.transfer.stat(key).await?.map(|listed| Timestamp::from_nanos(listed.modified_ns));
        }
        Ok(markers)
    });
    let [lock, ready, finished] = markers.await?;
    let head = &view.head;
    let newest = match foreign.first() {
        Some(checkpoint) => Some((
            describe_foreign(checkpoint),
            format!("{}, by another program", checkpoint.name),
            written(checkpoint),
        )),
        None => head.newest.as_ref().map(|commit| {
            (output::commit(commit), format!("{}, commit {}", commit.name, commit.id), commit.created)
        }),
    };

    let silence = head.lease.as_ref().filter(|holder| !holder.is_live()).map(|holder| {
        format!(
            "the publisher has been silent for {}: it is dead, or cannot reach the store",
            spoken(holder.renewed.age())
        )
    });
    let alarm = silence.or(head.lease.as_ref().and_then(|holder| holder.alarm.clone())).or(view.halt());
    let lease = head.lease.as_ref().map(|holder| {
        json!({ "host": holder.host, "pid": holder.pid, "epoch": head.epoch, "renewed": holder.renewed, "ttl_seconds": holder.ttl().as_secs_f64(), "live": holder.is_live() })
    });
    let commits = view.commits.iter().filter(|commit| commit.is_current()).count();
    let value = json!({
        "url": repo.url().to_string(),
        "newest": newest.as_ref().map(|(value, ..)| value),
        "age_seconds": newest.as_ref().map(|(.., created)| created.age().as_secs_f64()),
        "commits": commits,
        "best": head.best(),
        "run_id": head.run,
        "lease": lease,
        "lock": lock.is_some(),
        "ready": ready.is_some(),
        "finished": finished.is_some(),
        "alarm": alarm,
    });
    let ago = |time: Timestamp| format!("{} ago", spoken(time.age()));
    let since =
        |marker: Option<Timestamp>| marker.map_or("no".into(), |time| format!("yes, written {}", ago(time)));
    let rows = [
        ("url", repo.url().to_string()),
        (
            "newest",
            newest.as_ref().map_or("none".into(), |(_, text, created)| format!("{text}, {}", ago(*created))),
        ),
        (
            "layout",
            newest.as_ref().and_then(|(value, ..)| value["layout"].as_str()).unwrap_or("unknown").into(),
        ),
        ("commits", commits.to_string()),
        (
            "lease",
            head.lease.as_ref().map_or("free".into(), |holder| {
                format!("{holder}, epoch {}, renewed {}", head.epoch, ago(holder.renewed))
            }),
        ),
        ("run id", head.run.clone().unwrap_or("none".into())),
        ("lock", since(lock)),
        ("ready", since(ready)),
        ("finished", since(finished)),
        ("alarm", alarm.unwrap_or("none".into())),
    ];
    output::print(
        &repo.settings,
        value,
        output::table(rows.map(|(label, text)| [format!("{label}:"), text]).into()),
    )
}
