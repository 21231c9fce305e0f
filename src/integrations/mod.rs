//! The conventions of particular tools. The core reaches them only through the points of `repo::Integrations`.

mod alias;
mod bulletin;
mod deepracer;

use async_trait::async_trait;

use crate::config::Settings;
use crate::error::{Error, Result};
use crate::model::head::Head;
use crate::model::manifest::Manifest;
use crate::repo::Integrations;
use crate::transfer::Transfer;
use bulletin::Bulletin;

/// The integrations that the settings ask for.
pub struct Configured {
    settings: Settings,
    bulletin: Option<Bulletin>,
}

impl Configured {
    pub async fn open(transfer: &Transfer, settings: &Settings) -> Result<Self> {
        let bulletin = match &settings.bulletin {
            Some(url) => Some(Bulletin::new(transfer, &transfer.to(url, settings).await?)),
            None => None,
        };
        Ok(Self { settings: settings.clone(), bulletin })
    }
}

#[async_trait]
impl Integrations for Configured {
    async fn name_for(&self, transfer: &Transfer, word: &str, layout: &str) -> Result<Option<String>> {
        deepracer::name_for(transfer, &self.settings, word, layout).await
    }

    async fn best(&self, transfer: &Transfer, head: &Head) -> Result<Option<String>> {
        deepracer::best(transfer, &self.settings, head).await
    }

    fn before_commit(&self, manifest: &mut Manifest) {
        manifest.entries.extend(alias::entry(manifest, &self.settings));
    }

    async fn after_plain_keys(&self, newest: &Manifest) {
        if let Some(bulletin) = &self.bulletin {
            bulletin.post(newest).await;
        }
    }

    fn failure(&self) -> Option<Error> {
        self.bulletin.as_ref()?.failure()
    }

    fn implies_ready(&self, layout: &str) -> bool {
        deepracer::implies_ready(&self.settings, layout)
    }
}
