//! Finds the files of a plan that may have the bytes of another, as a hard link or a copy has. They go up after the rest,
//! so that the store can copy them. A wrong guess costs only that wait.

use std::collections::{HashMap, HashSet};

use super::plan::{Route, SendPlan};
use crate::disk::blocking;
use crate::error::Result;
use crate::transfer::Transfer;

/// The indices of the members that are not patched and are ours: those that go first, and the repeats.
pub async fn split(transfer: &Transfer, plan: &SendPlan) -> Result<(Vec<usize>, Vec<usize>)> {
    let size = |index: usize| plan.pinned.checkpoint.members[index].stamp.size;
    let is_whole = |index: &usize| !matches!(plan.routes[*index], Route::NotOurs | Route::Patch(..));
    let mut firsts: Vec<_> = (0..plan.routes.len()).filter(is_whole).collect();
    let mut by_size = HashMap::<_, Vec<_>>::new();
    for index in firsts.iter().copied().filter(|index| transfer.is_worth_reusing(size(*index))) {
        if matches!(plan.routes[index], Route::Plain | Route::Object) {
            by_size.entry(size(index)).or_default().push(index);
        }
    }
    let mut alike: Vec<_> = by_size.into_values().filter(|same| same.len() > 1).flatten().collect();
    alike.sort_unstable();
    let samples = alike.clone().into_iter().map(|index| {
        let pinned = plan.pinned.clone();
        blocking(move || pinned.open(&pinned.checkpoint.members[index])?.sample())
    });
    let (samples, mut seen) = (transfer.each(samples).await?, HashSet::new());
    let repeats: Vec<_> = alike
        .into_iter()
        .zip(samples)
        .filter(|(_, sample)| !seen.insert(*sample))
        .map(|(index, _)| index)
        .collect();
    firsts.retain(|index| repeats.binary_search(index).is_err());
    Ok((firsts, repeats))
}
