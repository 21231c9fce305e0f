//! The promises about deltas. Patches are applied here as docs/format.md describes them, with none of the follower's code.

use super::checker::{Verdict, ensure, identify_data};
use super::trainer::Files;
use super::world::{Facts, World};
use crate::model::commit::Delta;
use crate::model::delta::LONGEST_CHAIN;
use crate::model::head::Head;
use crate::model::manifest::{Location, Manifest};
use crate::model::{document, keys};

/// What the schedules of a single node must meet.
pub const EVENTS: &[&str] = &["delta", "piece fetched", "full copy skipped"];

/// For a piece of one frame, as all are here.
fn apply(piece: &[u8], base: &[u8], span: std::ops::Range<usize>) -> Vec<u8> {
    let shift = i64::from_le_bytes(piece[..8].try_into().unwrap());
    let mut body = &piece[20..];
    let [gaps, firsts, seconds] = [8, 12, 16].map(|at| {
        let length = u32::from_le_bytes(piece[at..at + 4].try_into().unwrap());
        let stored = body.split_off(..length as usize).unwrap();
        if stored.is_empty() { Vec::new() } else { zstd::decode_all(stored).unwrap() }
    });
    let old =
        |at: usize| usize::try_from(at as i64 + shift).ok().and_then(|at| base.get(at)).copied().unwrap_or(0);
    let mut added = Vec::new();
    let mut changes = firsts.into_iter().zip(seconds);
    for gap in gaps {
        added.resize(added.len() + 2 * usize::from(gap), 0);
        added.extend((gap < 255).then(|| changes.next().unwrap()).into_iter().flat_map(<[u8; 2]>::from));
    }
    added.resize(span.len(), 0);
    span.zip(added).map(|(at, added)| old(at).wrapping_add(added)).collect()
}

/// Notes each new delta's version, and checks that every delta in head still has its bytes.
pub fn check_bytes(world: &World, facts: &mut Facts) -> Verdict {
    // The versions that the deltas build on are no longer noted.
    if facts.is_excused {
        return Ok(());
    }
    for Delta { commit, base, .. } in facts.memo.head.deltas.clone() {
        let lacks =
            |key: &str| format!("the delta {} of {} lacks its bytes at {key}", commit.id, commit.name);
        if !facts.memo.known.contains_key(&commit.id) {
            let (mut homes, mut files) = (Vec::new(), Files::new());
            let mut read = |key: String| {
                let bytes = world.store.peek(&key).ok_or_else(|| lacks(&key))?.to_vec();
                Ok::<_, String>(homes.push_mut((key, bytes)).1.clone())
            };
            read(keys::attempt(&commit.id))?;
            let manifest: Manifest =
                document::decode(&read(keys::manifest(&commit.id))?, "a manifest").unwrap();
            for (entry, stored) in manifest.data_files() {
                let bytes = match &stored.at {
                    Location::Plain => return Err(format!("the delta {} has a plain key", commit.id)),
                    Location::Inline(bytes) => bytes.clone(),
                    Location::Object(name) => read(name.object_key())?,
                    Location::Patch(patch) => {
                        let old = &facts.memo.files[&base][patch.base.as_str()];
                        let mut bytes = old.clone();
                        bytes.resize(stored.sums.size as usize, 0);
                        for piece in &patch.pieces {
                            let span = piece.start as usize..piece.end as usize;
                            bytes.splice(span.clone(), apply(&read(piece.object.object_key())?, old, span));
                        }
                        bytes
                    }
                };
                files.insert(entry.path.as_str().into(), bytes);
            }
            let version =
                identify_data(facts, &files).map_err(|fault| format!("the delta {} {fault}", commit.id))?;
            facts.memo.files.insert(commit.id.clone(), files);
            facts.memo.known.insert(commit.id.clone(), (version, homes));
            facts.memo.delta_epoch = facts.memo.head.epoch;
            let is_joint = facts.memo.head.team.as_ref().is_some_and(|team| team.savers > 1);
            *facts.tally.entry(if is_joint { "delta of several nodes" } else { "delta" }).or_default() += 1;
        }
        for (key, bytes) in &facts.memo.known[&commit.id].1 {
            ensure(world.store.peek(key).is_some_and(|now| now == *bytes), || lacks(key))?;
        }
    }
    Ok(())
}

/// After a write of head, once the versions of its commits are known.
pub fn check_chain(facts: &mut Facts, was: &Head) -> Verdict {
    let (memo, head) = (&facts.memo, &facts.memo.head);
    let is_linked = head.deltas.windows(2).all(|pair| pair[1].base == pair[0].commit.id);
    let has_full_copy = head.newest.as_ref().is_some_and(|newest| head.deltas_up_to(newest).is_some());
    ensure(
        head.deltas.is_empty() || is_linked && has_full_copy && head.deltas.len() <= LONGEST_CHAIN,
        || "the chain of deltas is broken or too long".into(),
    )?;
    let original =
        head.newest.as_ref().and_then(|newest| Some((newest, head.delta(newest.copy_of.as_ref()?)?)));
    ensure(
        original.is_none_or(|(full, delta)| memo.version_of(full) == memo.version_of(&delta.commit)),
        || "a full copy is not of its delta".into(),
    )?;
    ensure(!head.finished || head.ahead().is_empty(), || "head is finished before a full copy".into())?;
    let followed = |head: &Head| head.chain_end().and_then(|end| memo.version_of(end));
    let goes_back = followed(head) < followed(was) && head.rewinds == was.rewinds;
    let is_destroyed = followed(was).is_some_and(|version| facts.destroyed.contains(&version));
    ensure(!goes_back || memo.delta_epoch != head.epoch || is_destroyed, || {
        "followers were sent back by the publisher that had sent them ahead".into()
    })?;
    let skipped = was.ahead().len().saturating_sub(head.ahead().len() + 1);
    let events = [
        ("delta withdrawn", goes_back),
        ("delta withdrawn after a rewrite", goes_back && memo.delta_epoch == head.epoch),
        ("full copy skipped", skipped > 0 && original.is_some()),
    ];
    events
        .into_iter()
        .for_each(|(event, was_met)| *facts.tally.entry(event).or_default() += u64::from(was_met));
    Ok(())
}
