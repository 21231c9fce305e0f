//! The local `.ready` and `.finished`. The ledger remembers a `.finished` of our making, so that a
//! publisher started in this directory does not take it for the trainer's word.

use std::fs::{self, File};

use crate::disk::state_dir::StateDir;
use crate::disk::{access, blocking, durable, scan};
use crate::error::{IoContext, Result};
use crate::model::keys;

pub async fn set_marker(state: &StateDir, marker: &'static str, is_up: bool) -> Result<()> {
    let (dir, path) = (state.dir.clone(), state.marker(marker));
    let change = blocking(move || {
        if scan::inspect(&path)?.is_some() == is_up {
            return Ok(None);
        }
        let made = match is_up {
            true => {
                let marker = File::create_new(&path).inspect(|_| access::inherit_owner(&path));
                Some(scan::stamp(&marker.and_then(|file| file.metadata()).at("create", &path)?))
            }
            false => fs::remove_file(&path).if_present("delete", &path).map(|_| None)?,
        };
        durable::sync_directory(&dir).map(|()| Some(made))
    });
    match change.await? {
        Some(made) if marker == keys::FINISHED => state.record(|ledger| ledger.finished = made).await,
        _ => Ok(()),
    }
}

pub async fn withdraw_finished(state: &StateDir) -> Result<()> {
    set_marker(state, keys::FINISHED, false).await
}
