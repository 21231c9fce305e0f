//! A sync of side files alone. It takes no lease and writes no marker, so any number may share a prefix,
//! also with the publisher of its checkpoints.

use std::sync::Arc;

use parking_lot::Mutex;

use super::flush::{Flush, Flushed};
use super::{Mode, Setup};
use crate::disk::clock;
use crate::error::Result;
use crate::model::keys;
use crate::repo::SideKeys;
use crate::side::announce::{self, Neighbour};
use crate::side::{self, Inbox, Offer, OnConflict, Rounds};

#[derive(Clone)]
pub struct Leaseless {
    rounds: Rounds,
    offer: Arc<Mutex<Offer>>,
}

impl Leaseless {
    pub async fn start(setup: &Setup) -> Result<Self> {
        let Setup { repo, state, .. } = setup;
        repo.create_bucket().await?;
        // A wrong bucket or wrong credentials show now, and not at the first upload.
        repo.transfer.list(keys::HEAD).await?;
        announce::withdraw(&SideKeys::without_lease(repo), state, setup.neighbour()).await?;
        if setup.neighbour() != Neighbour::Same {
            Inbox::new(repo, state, OnConflict::KeepLater).bring().await?;
        }
        let was_interrupted =
            state.ledger().interrupted && (setup.neighbour() != Neighbour::Same || setup.mode == Mode::Once);
        let since_ns = clock::watershed_ns().await?;
        let offer = Arc::new(Mutex::new(Offer {
            interrupted_ns: was_interrupted.then_some(since_ns),
            ..Offer::default()
        }));
        if setup.mode != Mode::Once {
            state
                .record(|ledger| (ledger.boot, ledger.interrupted) = (Some(setup.boot.clone()), true))
                .await?;
        }
        Ok(Self { rounds: side::start_uploads(SideKeys::without_lease(repo), state, offer.clone()), offer })
    }

    pub fn distrust_quiet(&self, distrusts: bool) {
        self.offer.lock().distrusts_quiet = distrusts;
    }

    pub async fn flush(&self, flush: Flush) -> Result<Flushed> {
        let left_out = self.rounds.complete(flush.on_outage).await?;
        Ok(Flushed { newest: None, finished: false, unfinished: None, warning: None, left_out })
    }
}
