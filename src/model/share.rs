//! What the other nodes tell the leader, and the order that it answers their offers with. A report names its
//! generation and its call, so one that lands late can delay a commit and never joins another.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::account::NotSafe;
use super::commit::Commit;
use super::digest::Digest;
use super::evidence::Evidence;
use super::id::CommitId;
use super::manifest::Entry;
use super::path::RelPath;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub generation: String,
    /// Unique to each write, so that writing it again shows that the node is alive.
    pub token: String,
    #[serde(rename = "word")]
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The node has restored, and waits at the barrier.
    Restored,
    FoundDamage(String),
    /// Its trainer is about to start anew, so the generation is over.
    #[serde(rename = "knocks")]
    Restarts,
    /// Its publisher has stopped, and may be back unless its trainer has exited too.
    Left {
        has_exited: bool,
        /// Its trainer has ended well, and all that it saved is committed.
        #[serde(default)]
        has_finished: bool,
    },
    /// Its trainer writes the marker, so it asks to lead.
    HasMarker,
    /// Its trainer has exited without writing one. It may have ended well and left new weights, such as an export.
    EndedWithoutMarker {
        has_weights: bool,
    },
    /// Its share of an unconfirmed commit has gained files or evidence, so it asks for another call.
    HasMore {
        has_exited: bool,
    },
    /// It is uploading its shards of an export. The count rises for as long as it does.
    SendsShards(u64),
    /// Its trainer has exited and those shards are in the bucket, or this is why one is not.
    Exited {
        lacks: Option<NotSafe>,
    },
    Answers(CommitId, Answer),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Why the node has no share yet.
    Waiting(String),
    /// Why it will never have one.
    Passed(String),
    /// It has a share, which has yet to stay unchanged for long enough.
    Settling,
    Offers(Offer),
    Sending,
    Delivered(Delivery),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub fingerprint: Digest,
    /// Its files and links, with their sizes.
    pub files: BTreeMap<RelPath, u64>,
    /// The paths that an index among them lists.
    pub listed: BTreeSet<String>,
    /// The files that no format shows to be whole.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unproven: BTreeSet<RelPath>,
    /// The trainer is known to have lived on after its last write.
    #[serde(default)]
    pub has_outlived: bool,
    /// The trainer has gone on to a later checkpoint, or has exited.
    pub is_closed: bool,
    /// What that node alone can show of its share.
    #[serde(default)]
    pub evidence: Evidence,
    /// It has less than the node's share before it.
    #[serde(default)]
    pub has_gap: bool,
    /// The trainer is known to be running.
    #[serde(default)]
    pub may_write_on: bool,
    /// The trainer has ended well.
    pub has_finished: bool,
    /// Its write-once files whose keys hold other bytes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overwrites: Vec<RelPath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub fingerprint: Digest,
    pub entries: Vec<Entry>,
    /// Its own versions of the files that another node has sent, unless they are known to be the same, and its notes.
    pub own_versions: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// By rank, the first bytes of the fingerprint of the share that was accepted.
    pub shares: Vec<u32>,
    /// For each path that several nodes hold, the one that sends it: the leader, or else the lowest rank.
    pub senders: BTreeMap<RelPath, u32>,
    /// The identity of each of those that the leader sends.
    #[serde(default)]
    pub identities: BTreeMap<RelPath, Digest>,
    pub may_go_plain: bool,
    /// Set if the shares are to go as their difference from this commit. An order for their full copy follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delta_base: Option<Commit>,
    /// Each node is to keep hold of its share, as the base of the next delta.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_shares: bool,
}

/// Every node reads the whole order. The full fingerprint is compared at the delivery.
fn abridge(fingerprint: Digest) -> u32 {
    fingerprint.short() as u32
}

impl Order {
    /// Each offer comes with its node's rank, and the leader's comes first.
    pub fn of(offers: &[(u32, Offer)], may_go_plain: bool) -> Self {
        let (mut first, mut senders) = (BTreeMap::new(), BTreeMap::new());
        let mut shares = vec![0; offers.iter().map(|(rank, _)| *rank as usize + 1).max().unwrap_or(0)];
        for (rank, offer) in offers {
            shares[*rank as usize] = abridge(offer.fingerprint);
            for path in offer.files.keys() {
                let sender: u32 = *first.entry(path).or_insert(*rank);
                if sender != *rank {
                    senders.insert(path.clone(), sender);
                }
            }
        }
        Self {
            shares,
            senders,
            identities: BTreeMap::new(),
            may_go_plain,
            delta_base: None,
            keeps_shares: false,
        }
    }

    pub fn accepts(&self, rank: u32, fingerprint: Digest) -> bool {
        self.shares.get(rank as usize) == Some(&abridge(fingerprint))
    }

    pub fn is_sent_by(&self, rank: u32, path: &RelPath) -> bool {
        self.senders.get(path).is_none_or(|sender| *sender == rank)
    }
}
