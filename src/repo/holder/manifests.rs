//! Checks a manifest and puts it in the store, which must come before any head that names it.

use std::sync::Arc;

use super::fenced::Fenced;
use crate::disk::blocking;
use crate::error::{Error, Kind, Result};
use crate::model::commit::{Commit, Standing};
use crate::model::digest::Digest;
use crate::model::manifest::Manifest;
use crate::model::time::Timestamp;
use crate::model::{document, keys, limits};

/// The commit that this returns has yet to get its sequence number.
pub async fn store(fenced: &Fenced, manifest: &Arc<Manifest>, standing: Standing) -> Result<Commit> {
    let described = manifest.clone();
    let (bytes, manifest_sha256) = blocking(move || {
        let refuse =
            |fault: String| Error::new(Kind::Other, format!("cannot commit {:?}: {fault}", described.name));
        described.validate().map_err(refuse)?;
        let bytes = document::encode(&*described)?;
        if bytes.len() as u64 > limits::MANIFEST_BYTES {
            return Err(
                refuse("its manifest is larger than 512 MiB".into()).remedy("pack small files into archives")
            );
        }
        let sha256 = Digest::of(&bytes);
        Ok((bytes, sha256))
    })
    .await?;
    fenced.put(&keys::manifest(&manifest.id), bytes).await?;
    Ok(Commit {
        id: manifest.id.clone(),
        sequence: 0,
        name: manifest.name.clone(),
        step: manifest.step,
        layout: manifest.layout.clone(),
        standing,
        evidence: manifest.evidence.clone(),
        counters: manifest.counters.clone(),
        continues: manifest.habits.continues.clone(),
        amends: None,
        ends_run: false,
        run_length: None,
        created: Timestamp::now(),
        files: manifest.files().count() as u64,
        bytes: manifest.bytes(),
        manifest_sha256,
        source: fenced.lease.id().into(),
        best: manifest.best.clone(),
        shares: manifest.entries.iter().any(|entry| entry.shared),
        copy_of: None,
        abandoned: None,
        dropped: None,
    })
}
