//! Starts the uploads that run beside a publisher's checkpoints.

use std::sync::Arc;
use std::time::Duration;

use super::announce::Announcer;
use super::capture::CaptureRules;
use super::outbox::{DirectoryWatch, Outbox};
use super::rounds::{Rounds, SideTask};
use super::send::SideSender;
use crate::config::SideFiles;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::model::account::NotSafe;
use crate::model::node::Node;
use crate::repo::{Repo, SideKeys};

/// A look at the handshake's marker costs no request, so it can come sooner than `--poll`.
const HANDSHAKE_LOOK: Duration = Duration::from_millis(50);

pub fn start_uploads(keys: SideKeys, state: &Arc<StateDir>, watch: Arc<dyn DirectoryWatch>) -> Rounds {
    let settings = keys.repo.settings.clone();
    let rules = CaptureRules { checks_formats: settings.check_formats, ..CaptureRules::default() };
    let sender = SideSender { keys, state: state.clone(), rules, unnamed_keys: Arc::default() };
    let outbox = (settings.side_files != SideFiles::Off).then(|| Outbox::shared(&sender, watch));
    let mut tasks = Vec::<(Box<dyn SideTask>, _)>::new();
    if !settings.handshake.is_empty() {
        let announcer = Announcer { sender, side_files: outbox.clone(), early_round: None };
        tasks.push((Box::new(announcer), settings.poll.min(HANDSHAKE_LOOK)));
    }
    tasks.extend(outbox.map(|outbox| (Box::new(outbox) as _, settings.side_interval)));
    Rounds::spawn(tasks)
}

/// Uploads the files as side files, once and with no lease. Returns those that it left out.
pub async fn send_alone(
    repo: &Repo,
    state: &Arc<StateDir>,
    nodes: Vec<Node>,
    writer_may_be_killed: bool,
) -> Result<Vec<NotSafe>> {
    let rules = CaptureRules {
        checks_formats: repo.settings.check_formats,
        writer_may_be_killed,
        ..CaptureRules::default()
    };
    let sender = SideSender {
        keys: SideKeys::without_lease(repo),
        state: state.clone(),
        rules,
        unnamed_keys: Arc::default(),
    };
    let sends: Vec<_> = nodes.into_iter().map(|node| sender.clone().send(node)).collect();
    let left_out = repo.transfer.each(sends).await?.into_iter().flatten().collect();
    sender.keys.tell_followers().await?;
    state.side.save().await;
    Ok(left_out)
}
