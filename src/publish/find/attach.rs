//! Files that carry a checkpoint's step in their name, in the directory or outside it. They never make a
//! checkpoint complete; one that lacks its own waits for quiet, and is committed again when that comes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::completeness::{self, Circumstances};
use crate::config::places::Attachment;
use crate::disk::ledger::Ledger;
use crate::disk::state_dir::StateDir;
use crate::disk::{access, durable, scan, timeline, writers};
use crate::error::{IoContext, Result};
use crate::layout::{self, LastStop, Layout, LocalTree, Status, Survey, SurveyContext, Tree};
use crate::model::keys;
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;

/// The start of its files' paths in a commit, and its folder if that lies outside `root`.
fn locate(attachment: &Attachment, root: &Path) -> (String, Option<PathBuf>) {
    let folder = root.join(&attachment.folder).components().collect::<PathBuf>();
    match folder.strip_prefix(root).ok().and_then(Path::to_str) {
        Some("") => (String::new(), None),
        Some(inside) if RelPath::new(inside).is_ok() => (format!("{inside}/"), None),
        _ => (String::new(), Some(folder)),
    }
}

/// Each file with its step and its place. A restore leaves a copy of an outside one in the directory, and
/// that counts until the trainer writes its own anew.
fn find(attachment: &Attachment, tree: &LocalTree, root: &Path) -> Result<Vec<(u64, Node, PathBuf)>> {
    let (start, outside) = locate(attachment, root);
    let step = |path: &RelPath| attachment.name.number("step", path.as_str().strip_prefix(&start)?);
    let inside = tree.nodes().iter().filter(|node| node.is_file() && step(&node.path).is_some());
    let mut found: BTreeMap<_, _> =
        inside.map(|node| (node.path.clone(), (node.clone(), node.path.as_str().into()))).collect();
    let listed = outside.map_or(Ok(None), |folder| fs::read_dir(&folder).if_present("list", &folder))?;
    for entry in listed.into_iter().flatten().flatten() {
        let path = entry.file_name().to_str().and_then(|name| RelPath::new(name).ok());
        let Some(path) = path.filter(|path| step(path).is_some() && !keys::is_reserved(path)) else {
            continue;
        };
        let Some(metadata) = scan::inspect(&entry.path())?.filter(fs::Metadata::is_file) else { continue };
        let node = timeline::dated_alone(scan::node(path, NodeKind::File, &metadata));
        if found.get(&node.path).is_none_or(|(copy, _)| copy.changed_ns < node.written_ns) {
            found.insert(node.path.clone(), (node, entry.path()));
        }
    }
    Ok(found.into_values().filter_map(|(node, place)| Some((step(&node.path)?, node, place))).collect())
}

/// Attachments would pass for another program's newer weights. A snapshot takes them as it takes any file.
pub async fn survey_without(
    context: SurveyContext<'_>,
    tree: &LocalTree,
    attachments: &[Attachment],
    root: &Path,
) -> Result<Survey> {
    if !attachments.is_empty() && !context.rules.established.is_some_and(Layout::is_snapshot) {
        let rest = tree.without(|node| is_attachment(&node.path, attachments, root));
        let survey = layout::survey(SurveyContext { tree: &rest, ..context }).await?;
        if !survey.layout().is_some_and(Layout::is_snapshot) {
            return Ok(survey);
        }
    }
    layout::survey(context).await
}

pub fn attach(survey: &mut Survey, attachments: &[Attachment], tree: &LocalTree, root: &Path) -> Result<()> {
    for attachment in attachments {
        let found = find(attachment, tree, root)?;
        for checkpoint in survey.checkpoints_mut().filter(|checkpoint| checkpoint.is_complete()) {
            let Some(step) = checkpoint.step else { continue };
            let mut own = found.iter().filter(|(number, ..)| *number == step).peekable();
            checkpoint.needs_quiet |= own.peek().is_none();
            own.for_each(|(_, node, place)| checkpoint.attach(node.clone(), place.clone()));
        }
    }
    Ok(())
}

/// Takes out the attachments that are being written, or that the trainer may have died in.
pub fn detach_doubtful(survey: &mut Survey, state: &StateDir, now: &Circumstances) {
    let (ledger, trainer) = (&now.ledger, now.trainer.state);
    for checkpoint in survey.checkpoints_mut().filter(|checkpoint| !checkpoint.attached.is_empty()) {
        let is_last_save =
            checkpoint.status == Status::Current && !completeness::was_seen(checkpoint, ledger);
        let is_doubtful = |node: &&Node| {
            let went_unwatched =
                now.rules.last_stop == LastStop::Interrupted && node.changed_ns < now.rules.since_ns;
            if is_last_save
                && (went_unwatched || trainer.may_be_killed() && !trainer.is_yet_to_exit())
                && !state.side.is_suspect(&node.path, node.stamp)
            {
                tracing::warn!(
                    "leaving out {:?}, which the trainer may have died in; if it is whole, touch it",
                    node.path
                );
                state.side.suspect(&node.path, node.stamp);
            }
            is_last_save && trainer.may_be_killed() || state.side.is_suspect(&node.path, node.stamp)
        };
        let is_new = |node: &&Node| {
            checkpoint.attached.contains_key(&node.path) && ledger.content(&node.path, node.stamp).is_none()
        };
        let is_open = |node: &Node| writers::is_open_for_writing(&checkpoint.place(node, &state.dir));
        let waits = |node: &&Node| is_open(node) || !has_usual_size(node, ledger) && is_doubtful(node);
        let doubtful: Vec<_> =
            checkpoint.files().filter(is_new).filter(waits).map(|node| node.path.clone()).collect();
        checkpoint.members.retain(|node| !doubtful.contains(&node.path));
        checkpoint.attached.retain(|path, _| !doubtful.contains(path));
        checkpoint.needs_quiet |= !doubtful.is_empty();
    }
}

/// Whether it is as large as the one that was last committed with a checkpoint, and so has not been cut short.
fn has_usual_size(node: &Node, ledger: &Ledger) -> bool {
    let kind = layout::family(node.path.as_str());
    let mut committed = ledger.held.iter().rev().flat_map(|held| held.paths.iter());
    let before = committed.find(|(path, known)| known.outside && layout::family(path.as_str()) == kind);
    before.is_some_and(|(_, known)| known.stamp.size == node.stamp.size)
}

pub fn is_attachment(path: &RelPath, attachments: &[Attachment], root: &Path) -> bool {
    attachments.iter().any(|attachment| {
        path.as_str()
            .strip_prefix(&locate(attachment, root).0)
            .is_some_and(|name| attachment.name.matches(name))
    })
}

/// Copies what a restore has put in the directory to the outside folders that lack it.
pub fn copy_out(attachments: &[Attachment], tree: &LocalTree, root: &Path) -> Result<()> {
    for attachment in attachments {
        let (_, Some(folder)) = locate(attachment, root) else { continue };
        for node in
            tree.nodes().iter().filter(|node| node.is_file() && attachment.name.matches(node.path.as_str()))
        {
            let (from, to) = (node.path.under(root), node.path.under(&folder));
            if scan::inspect(&to)?.is_some() {
                continue;
            }
            durable::create_directories(&folder)?;
            let draft = folder.join(format!("{}.tmp", keys::PRIVATE));
            let copied = fs::copy(&from, &draft).and_then(|_| {
                let copy = fs::File::open(&draft)?;
                copy.set_modified(fs::metadata(&from)?.modified()?).and_then(|()| copy.sync_all())
            });
            access::inherit_owner(&draft);
            copied.and_then(|()| fs::rename(&draft, &to)).at("write", &to)?;
        }
    }
    Ok(())
}
