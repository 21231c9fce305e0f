//! Puts together what a sync talks to: the store, the prefix and the integrations.

use std::sync::Arc;

use crate::config::{Settings, StoreUrl};
use crate::error::Result;
use crate::integrations::Configured;
use crate::repo::Repo;
use crate::store::{self, Store};
use crate::transfer::{Budget, Transfer};

pub async fn open(url: &StoreUrl, settings: &Settings, budget: Arc<Budget>) -> Result<Repo> {
    open_on(store::open(url, settings).await?, url, settings, budget).await
}

pub async fn open_on(
    store: Arc<dyn Store>,
    url: &StoreUrl,
    settings: &Settings,
    budget: Arc<Budget>,
) -> Result<Repo> {
    let transfer = Transfer::new(store, url, settings, budget);
    let integrations = Arc::new(Configured::open(&transfer, settings).await?);
    let mut repo = Repo::new(transfer, settings, integrations);
    if let Some(shared) = settings.lock_url.as_ref().filter(|shared| *shared != url) {
        repo.add_lock(repo.transfer.to(shared, settings).await?);
    }
    Ok(repo)
}
