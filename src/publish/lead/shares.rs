//! Says whose files make up the checkpoint that is about to be committed, and so which nodes must send any.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::own_share::CallToMake;
use crate::model::manifest::Manifest;
use crate::model::share::{Offer, Order};
use crate::model::team::Call;
use crate::publish::send::plan::SendPlan;
use crate::transfer::Transfer;

pub enum Shares {
    /// All are ours.
    Own,
    /// The other nodes' are in a commit, which has this manifest.
    Amending(Arc<Manifest>),
    Offered(Offered),
}

pub struct Offered {
    pub call: Call,
    /// Each with its node's rank. Ours comes first.
    pub offers: Vec<(u32, Offer)>,
}

impl Offered {
    /// Notes in the plan the keys that the other nodes' files may leave behind.
    pub fn expect_in(&self, plan: &mut SendPlan, order: &Order, transfer: &Transfer) {
        for (rank, offer) in &self.offers[1..] {
            for (path, size) in offer.files.iter().filter(|(path, _)| order.is_sent_by(*rank, path)) {
                plan.expect(transfer, path, *size, false);
            }
        }
    }
}

impl Shares {
    /// The other nodes send nothing if a commit has all that they offer.
    pub fn of(CallToMake { call, previous, .. }: CallToMake, offers: Vec<(u32, Offer)>) -> Self {
        let has_all = |previous: &Arc<Manifest>| {
            let entries = previous.by_path();
            let mut files = offers[1..].iter().flat_map(|(_, offer)| &offer.files);
            files.all(|(path, size)| entries.get(path).is_some_and(|entry| entry.node().stamp.size == *size))
        };
        previous.filter(has_all).map_or_else(|| Self::Offered(Offered { call, offers }), Self::Amending)
    }

    /// Those of the files that the nodes have offered or committed.
    pub fn bytes(&self) -> u64 {
        let sizes: BTreeMap<_, _> = self.offers().iter().flat_map(|(_, offer)| &offer.files).collect();
        if let Self::Amending(previous) = self {
            previous.bytes()
        } else {
            sizes.into_values().fold(0, |sum, size| sum.saturating_add(*size))
        }
    }

    pub fn call(&self) -> Option<&Call> {
        if let Self::Offered(offered) = self { Some(&offered.call) } else { None }
    }

    pub fn offers(&self) -> &[(u32, Offer)] {
        if let Self::Offered(offered) = self { &offered.offers } else { &[] }
    }

    pub fn of_peers(&self) -> &[(u32, Offer)] {
        self.offers().get(1..).unwrap_or_default()
    }
}
