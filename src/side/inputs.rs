//! Objects that a program needs before it starts. Only the store's own word that a key is missing counts
//! as that: an outage is sat out, and a refusal is an error, also for an optional one.

use std::path::Path;
use std::sync::Arc;

use super::receive::ObjectVersion;
use crate::config::Settings;
use crate::config::places::Input;
use crate::disk::side_ledger::SyncedFile;
use crate::disk::state_dir::{self, Scratch, StateDir};
use crate::disk::{access, blocking, durable};
use crate::error::{Error, IoContext, Kind, Result};
use crate::install::{has_room_for, same_file};
use crate::model::path::RelPath;
use crate::model::{id, keys};
use crate::retry::UNTIL_REACHED;
use crate::store::Listed;
use crate::transfer::Transfer;

#[derive(Default)]
pub struct Inputs(Vec<(Input, bool, Transfer)>);

impl Inputs {
    /// `like` lends its budget.
    pub async fn open(settings: &Settings, like: &Transfer) -> Result<Self> {
        let required = settings.inputs.iter().map(|input| (input, true));
        let (mut all, mut like) = (Vec::<(Input, bool, Transfer)>::new(), like.clone());
        like.meter = Arc::default();
        for (input, is_required) in
            required.chain(settings.optional_inputs.iter().map(|input| (input, false)))
        {
            let transfer = match all.iter().find(|(other, ..)| other.folder == input.folder) {
                Some((.., same)) => same.clone(),
                None => like.to(&input.folder, settings).await?,
            };
            all.push((input.clone(), is_required, transfer));
        }
        Ok(Self(all))
    }

    /// Why a store is to blame for time running out, if one is.
    pub fn blame(&self) -> Option<Error> {
        self.0.first()?.2.meter.blame()
    }

    /// Fails if a required one is missing. It fetches nothing.
    pub async fn check(&self) -> Result<()> {
        for (input, _, transfer) in self.0.iter().filter(|(_, is_required, _)| *is_required) {
            find(input, true, transfer).await?;
        }
        Ok(())
    }

    /// One that lands in one of the `synced` directories is noted there, so that it is not uploaded.
    pub async fn fetch(&self, synced: &[Arc<StateDir>]) -> Result<()> {
        for (input, is_required, transfer) in &self.0 {
            let fetched = || async {
                match find(input, *is_required, transfer).await? {
                    Some(listed) => install(ObjectVersion::unrecorded(listed), &input.path, transfer, synced)
                        .await
                        .map(|()| true),
                    None => Ok(false),
                }
            };
            let place = transfer.url.place(&input.name);
            match UNTIL_REACHED.run(fetched).await? {
                true => tracing::info!("fetched {place} as {:?}", input.path),
                false => tracing::info!("the optional input {place} is not there"),
            }
        }
        Ok(())
    }
}

async fn find(input: &Input, is_required: bool, transfer: &Transfer) -> Result<Option<Listed>> {
    let (key, place) = (&input.name, transfer.url.place(&input.name));
    if let Some(listed) = transfer.stat(key).await? {
        return Ok(Some(listed));
    }
    // A reply to HEAD cannot tell a missing key from a missing bucket.
    match transfer.read(key, 0).await {
        Ok(None) if is_required => Err(Error::new(Kind::Usage, format!("the input {place} does not exist"))
            .remedy("upload it, correct its URL, or move it to `optional_inputs`")),
        Ok(None) => Ok(None),
        Err(error) if error.kind != Kind::Damaged => Err(error),
        _ => Err(Error::new(Kind::Changed, format!("{place} has just appeared"))),
    }
}

async fn install(
    version: ObjectVersion,
    path: &Path,
    transfer: &Transfer,
    synced: &[Arc<StateDir>],
) -> Result<()> {
    let path = state_dir::absolute(path)?;
    let folder = path.parent().unwrap_or(&path).to_owned();
    let home = synced
        .iter()
        .filter(|state| path.starts_with(&state.dir))
        .max_by_key(|state| state.dir.clone())
        .cloned();
    durable::create_directories(&folder)?;
    let scratch = match &home {
        Some(state) => state.scratch()?,
        None => Scratch::at(folder.join(format!("{}-{}.tmp", keys::PRIVATE, id::token())))?,
    };
    let draft = scratch.0.join("file");
    let sums = version.download(transfer, &draft).await?;
    let (as_draft, owner) = (version.as_draft(draft), home.clone());
    blocking(move || {
        // Left alone, it gives a snapshot no cause for a new commit.
        let same = same_file(&path, &sums).map(|file| file.stamp());
        let inside = owner.as_ref().and_then(|state| {
            Some((state, RelPath::new(path.strip_prefix(&state.dir).ok()?.to_str()?).ok()?))
        });
        let stamp = match (same, &inside) {
            (Some(stamp), _) => stamp,
            (None, Some((state, inside))) if has_room_for(&state.dir, inside)? => {
                as_draft.install(state, inside, &sums)?
            }
            (None, _) => {
                access::give_to_owner_of(&folder, &as_draft.draft);
                let stamp = as_draft.prepare()?;
                std::fs::rename(&as_draft.draft, &path).at("install", &path).map(|()| stamp)?
            }
        };
        if let Some((state, inside)) = inside {
            state.side.note(&inside, SyncedFile::received(stamp, None, false));
        }
        durable::sync_directory(&folder)
    })
    .await?;
    if let Some(state) = home {
        state.side.save().await;
    }
    Ok(())
}
