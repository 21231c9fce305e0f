//! Downloads the finished files of an upload into staging while the rest of it is still going up. It installs nothing and
//! deletes nothing to make room. The install checks each block against the manifest, as it does after any cut-off download.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::fetch::Fetch;
use super::selection::Selection;
use super::stage::known_blocks;
use crate::disk::staging::Staging;
use crate::disk::state_dir::StateDir;
use crate::disk::{self, blocking};
use crate::error::Result;
use crate::model::progress::{SentFile, Uploading};
use crate::repo::{Recipe, Repo, Start};
use crate::transfer::Downloader;

/// Few enough to leave the limit on open files to the install, which may run at the same time.
const FILES_AT_ONCE: usize = 16;

/// It runs until it is dropped.
pub struct Prefetch {
    news: watch::Sender<Uploading>,
    staged: Arc<Mutex<Vec<PathBuf>>>,
    task: AbortOnDropHandle<()>,
}

impl Prefetch {
    pub fn start(repo: &Repo, state: &Arc<StateDir>, selection: &Selection, uploading: &Uploading) -> Self {
        let (news, staged) = (watch::Sender::new(uploading.clone()), Arc::<Mutex<_>>::default());
        let work = run(repo.clone(), state.clone(), selection.clone(), news.subscribe(), staged.clone());
        // The install meets any failure again, and reports it.
        let work =
            async { work.await.unwrap_or_else(|error| tracing::debug!("cannot fetch ahead: {error}")) };
        Self { news, staged, task: AbortOnDropHandle::new(tokio::spawn(Box::pin(work).in_current_span())) }
    }

    /// Says whether that is the upload which it fetches.
    pub fn hear(&self, uploading: &Uploading) -> bool {
        let is_ours = self.news.borrow().id == uploading.id;
        self.news
            .send_if_modified(|known| is_ours && std::mem::replace(known, uploading.clone()) != *uploading);
        is_ours
    }

    /// Deletes the files, for an upload that has ended without a commit.
    pub async fn discard(self) {
        self.task.abort();
        let _ = self.task.await;
        let staged = std::mem::take(&mut *self.staged.lock());
        disk::best_effort(move || staged.iter().for_each(|file| drop(std::fs::remove_file(file)))).await;
    }
}

async fn run(
    repo: Repo,
    state: Arc<StateDir>,
    selection: Selection,
    mut news: watch::Receiver<Uploading>,
    staged: Arc<Mutex<Vec<PathBuf>>>,
) -> Result<()> {
    let (Uploading { id, bytes, .. }, room) = (news.borrow().clone(), state.room.clone());
    let space = blocking(move || Ok(room.space())).await?;
    if space.is_some_and(|space| space.free < bytes.saturating_add(space.margin)) {
        return Ok(());
    }
    let downloader = Downloader::reusing(&repo.transfer, known_blocks(&repo, &state, &id).await);
    let (staging, places) = (Staging::of(&state), Arc::new(Semaphore::new(FILES_AT_ONCE)));
    let fetch = |SentFile { path, stored }| {
        let sums = stored.sums.clone();
        let recipe = Recipe { start: Start::InStore(path.clone(), stored), patches: Vec::new() };
        let fetch = Fetch::new(&staging, path, &sums, recipe);
        staged.lock().push(fetch.file());
        let (downloader, places) = (downloader.clone(), places.clone());
        async move {
            let _place = places.acquire().await;
            fetch.run(downloader).await
        }
    };
    let (mut lists_read, mut contents, mut running) = (0, HashSet::new(), FuturesUnordered::new());
    loop {
        let keys: Vec<_> = news.borrow_and_update().list_keys().skip(lists_read).collect();
        lists_read += keys.len();
        let lists = futures::future::try_join_all(keys.iter().map(|key| repo.sent_list(key))).await?;
        let is_wanted = |SentFile { path, stored }: &SentFile| {
            let is_repeat =
                repo.transfer.is_worth_reusing(stored.sums.size) && !contents.insert(stored.sums.identity());
            stored.sums.covers_size() && selection.wants(path) && !is_repeat
        };
        let wanted: Vec<_> =
            lists.into_iter().flatten().flat_map(|list| list.files).filter(is_wanted).collect();
        running.push(repo.transfer.each(wanted.into_iter().map(fetch)));
        loop {
            tokio::select! {
                biased;
                Some(fetched) = running.next() => drop(fetched?),
                changed = news.changed() => match changed {
                    Ok(()) => break,
                    Err(_) => return Ok(()),
                },
            }
        }
    }
}
