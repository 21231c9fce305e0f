//! `tag` and `untag`. They take no lease, so they work beside a running publisher, and showing tags needs only read access.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::once::{limited, persist};
use super::output;
use crate::error::{Kind, Result};
use crate::model::commit::Commit;
use crate::model::tag::{Tag, TagMove};
use crate::repo::tags::{self, TagChange};
use crate::repo::{Repo, View, verify};
use crate::session::{self, TagTarget};

async fn view(repo: &Repo) -> Result<View> {
    persist(repo, async || repo.view().await?.ok_or_else(|| repo.no_checkpoint())).await
}

fn describe(view: &View, name: &str, tag: &Tag) -> Value {
    let describe_move =
        |made: &TagMove| json!({ "to": output::label(view, &made.to), "at": made.at, "host": made.host });
    json!({ "tag": name, "commit": output::commit(&tag.commit), "moves": Vec::from_iter(tag.moves.iter().map(describe_move)) })
}

/// The JSON of `status`, and its rows. They say which tags are on a commit that has lost a file.
pub async fn checked(repo: &Repo, view: &View) -> Result<(Vec<Value>, Vec<(&'static str, String)>)> {
    let commits: BTreeMap<_, _> =
        view.head.tags.iter().map(|(_, tag)| (&tag.commit.id, &tag.commit)).collect();
    let checks = commits.values().map(|commit| {
        let (repo, commit) = (repo.clone(), Commit::clone(commit));
        async move {
            match verify::presence(&repo, &commit).await {
                Err(fault) if fault.kind == Kind::Damaged => {
                    Ok(Some((commit.id, fault.message().to_string())))
                }
                present => present.map(|()| None),
            }
        }
    });
    let faults: BTreeMap<_, _> =
        repo.transfer.each(checks.collect::<Vec<_>>()).await?.into_iter().flatten().collect();
    let each = view.head.tags.iter().map(|(name, tag)| {
        let has_failed = view.head.damaged.contains(&tag.commit.id);
        let fault =
            faults.get(&tag.commit.id).cloned().or(has_failed.then(|| "it has failed `verify`".into()));
        let (mut value, place) =
            (describe(view, name, tag), output::name_and_id(&output::commit(&tag.commit)));
        let damage = fault.as_ref().map(|fault| format!(", which is DAMAGED: {fault}")).unwrap_or_default();
        value["damage"] = fault.into();
        (value, ("tag", format!("{name} is on {place}{damage}")))
    });
    Ok(each.unzip())
}

pub async fn list(repo: &Repo) -> Result<u8> {
    let view = view(repo).await?;
    let mut rows = vec![["TAG", "COMMIT", "NAME", "MOVED"].map(String::from)];
    for (name, Tag { commit, moves, .. }) in view.head.tags.iter() {
        let moved = moves.first().map(|last| last.at.to_string()).unwrap_or_default();
        rows.push([name.clone(), commit.id.to_string(), commit.name.clone(), moved]);
    }
    if view.head.tags.is_empty() {
        tracing::info!("{} has no tag", repo.url());
        rows.clear();
    }
    let values: Vec<_> = view.head.tags.iter().map(|(name, tag)| describe(&view, name, tag)).collect();
    output::print(&repo.settings, json!({ "tags": values }), output::table(rows))
}

pub async fn history(repo: &Repo, name: &str) -> Result<u8> {
    let view = view(repo).await?;
    let tag = view.head.tags.get(name).ok_or_else(|| tags::absent(repo, &view.head, name))?;
    let mut rows = vec![["MOVED", "COMMIT", "NAME", "FROM HOST", "STILL KEPT"].map(String::from)];
    for TagMove { to, at, host, .. } in &tag.moves {
        let kept = view.of_version(&to.version);
        let id = kept.map_or(&to.version, |commit| &commit.id).to_string();
        rows.push([
            at.to_string(),
            id,
            to.name.clone(),
            host.clone(),
            if kept.is_some() { "yes" } else { "no" }.into(),
        ]);
    }
    output::print(&repo.settings, describe(&view, name, tag), output::table(rows))
}

/// It is not tried again after an outage, since `last` may then be another checkpoint, and going back twice undoes itself.
pub async fn set(repo: &Repo, name: &str, target: TagTarget<'_>, expected: Option<&str>) -> Result<u8> {
    let moved = Box::pin(session::move_tag(repo, name, target, expected));
    let (commit, before) = limited(&repo.settings, Some(&repo.transfer.meter), moved).await?;
    if let Some(why) = commit.evidence.doubt() {
        tracing::warn!("{:?} is unconfirmed, and may be half a save: {why}", commit.name);
    }
    let (now, was) = (output::commit(&commit), before.as_ref().map(output::commit));
    let text = match before.zip(was.as_ref()) {
        Some((before, _)) if before.version() == commit.version() => {
            format!("{name} is already on {}", output::name_and_id(&now))
        }
        Some((_, was)) => {
            format!("{name} is now on {}; it was on {}", output::name_and_id(&now), output::name_and_id(was))
        }
        None => format!("{name} is now on {}", output::name_and_id(&now)),
    };
    output::print(&repo.settings, json!({ "tag": name, "commit": now, "before": was }), [text])
}

pub async fn remove(repo: &Repo, name: &str, expected: Option<&str>) -> Result<u8> {
    let change = TagChange::new(name, expected);
    let was =
        output::commit(&limited(&repo.settings, Some(&repo.transfer.meter), change.remove(repo)).await?);
    let text = format!("removed {name}, which was on {}", output::name_and_id(&was));
    output::print(&repo.settings, json!({ "tag": name, "commit": null, "before": was }), [text])
}
