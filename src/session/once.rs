//! `push` and `pull`: a sync that ends once it has moved what there is.

use std::future::pending;
use std::sync::Arc;

use super::control::Control;
use super::lifecycle::Lifecycle;
use super::publishing;
use crate::config::{Settings, SyncSpec};
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::follow;
use crate::model::manifest::Manifest;
use crate::model::start::StartKind;
use crate::publish::phase::RunEnd;
use crate::publish::{self, Flushed};
use crate::repo::{Repo, choose};
use crate::transfer::OnOutage;

/// Runs a publisher that only uploads and exits. `limit` resolves with the reason to give up.
pub async fn push(
    repo: &Repo,
    state: &Arc<StateDir>,
    boot: String,
    limit: impl Future<Output = Error>,
) -> Result<Flushed> {
    let nothing = |what: &str| Error::new(Kind::NoCheckpoint, format!("{:?} {what}", state.dir));
    let life = Lifecycle::of_one_publisher(&Settings::standard(&[]), false);
    life.let_syncs_start();
    life.end(
        RunEnd::Push(if repo.settings.timeout.is_some() { OnOutage::Wait } else { OnOutage::Fail }),
        false,
    );
    let pushed = async {
        let holds_anything = async {
            Ok(!repo.settings.has_checkpoints() || publish::holds_anything(state, &repo.settings).await?)
        };
        let holds_anything: Result<bool> = tokio::select! {
            holds = holds_anything => holds,
            late = life.deadline() => Err(late),
        };
        if !holds_anything? {
            return Err(nothing("holds no checkpoint")
                .remedy("check the path; to upload any files as they are, add --layout files"));
        }
        publishing::publish(&life, 0, &*Control::new(repo, state, Some(StartKind::Push), boot).await?, false)
            .await
    };
    let limited = async {
        life.give_up(limit.await);
        pending().await
    };
    let pushed = tokio::select! {
        pushed = pushed => pushed?,
        never = limited => never,
    };
    match pushed.unwrap_or_default() {
        Flushed { newest: None, not_safe, .. }
            if repo.settings.has_checkpoints()
                && let Some(why) = not_safe.summary() =>
        {
            Err(nothing(&format!("holds no complete checkpoint: {why}"))
                .remedy("let the save end; to upload the files as they are, add --layout files"))
        }
        flushed => Ok(flushed),
    }
}

pub enum Pulled {
    Checkpoint(Arc<Manifest>),
    /// How many the prefix has for us, where it has no checkpoints.
    SideFiles(usize),
    /// The prefix is empty, and that was allowed for.
    Nothing,
}

/// Runs the steps of a follower once. With no name it takes the newest checkpoint.
pub async fn pull(repo: &Repo, spec: &SyncSpec, name: Option<&str>, may_be_empty: bool) -> Result<Pulled> {
    if !spec.settings.has_checkpoints() {
        return match follow::pull_side_files(repo, spec).await {
            Err(error) if error.kind == Kind::NoCheckpoint && may_be_empty => Ok(Pulled::SideFiles(0)),
            pulled => pulled.map(Pulled::SideFiles),
        };
    }
    match follow::pull(repo, name, spec).await {
        // A mistyped name must not pass for a first run.
        Err(error)
            if error.kind == Kind::NoCheckpoint
                && may_be_empty
                && (name.is_none()
                    || choose::by_name(repo, None).await.tolerate(Kind::NoCheckpoint)?.is_none()) =>
        {
            tracing::info!("nothing to pull: {}", error.message());
            Ok(Pulled::Nothing)
        }
        pulled => pulled.map(Pulled::Checkpoint),
    }
}
