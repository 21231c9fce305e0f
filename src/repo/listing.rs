//! The plain keys of a prefix, as a tree for a layout to judge. Side files of ours are set apart, so that
//! none passes for a checkpoint, or for progress behind a `.lock`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use async_trait::async_trait;

use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::Tree;
use crate::model::digest::{Digest, Hasher};
use crate::model::keys;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;
use crate::store::{Listed, Read};
use crate::transfer::{Fetched, Transfer};

/// An object has no mode, so it gets that of a new file.
const FILE_MODE: u32 = 0o644;

pub struct Listing {
    pub transfer: Transfer,
    pub objects: BTreeMap<String, Listed>,
    /// The keys that have a side file's record.
    pub recorded: Vec<Listed>,
    pub has_head: bool,
    /// How many keys it took the store to list, ours too.
    pub length: usize,
    nodes: Vec<Node>,
}

impl Listing {
    pub async fn take(transfer: &Transfer) -> Result<Self> {
        let all = transfer.list("").await?;
        let (has_head, length) = (all.iter().any(|listed| listed.key == keys::HEAD), all.len());
        let nested_head = format!("/{}", keys::HEAD);
        let other_runs: Vec<_> = all
            .iter()
            .filter_map(|listed| Some(format!("{}/", listed.key.strip_suffix(&nested_head)?)))
            .collect();
        let belongs = |listed: &Listed| {
            !listed.key.split('/').any(|name| name == keys::PRIVATE)
                && !other_runs.iter().any(|run| listed.key.starts_with(run))
        };
        let records: BTreeSet<_> = all
            .iter()
            .filter(|listed| listed.key.starts_with(keys::SIDE))
            .map(|listed| listed.key.clone())
            .collect();
        let is_recorded =
            |listed: &Listed| !records.is_empty() && records.contains(&keys::side_record(&listed.key));
        let (recorded, others): (_, Vec<_>) = all.into_iter().filter(belongs).partition(is_recorded);
        let objects: BTreeMap<_, _> = others.into_iter().map(|listed| (listed.key.clone(), listed)).collect();
        Ok(Self {
            transfer: transfer.clone(),
            nodes: objects.values().filter_map(Self::node_of).collect(),
            objects,
            recorded,
            has_head,
            length,
        })
    }

    /// `None` for a key that is no plain path, such as a console's "folder/", which is never downloaded.
    pub fn node_of(listed: &Listed) -> Option<Node> {
        let stamp = Stamp {
            // Tells two versions apart that have the same size and second.
            inode: Digest::of(&listed.etag).short(),
            size: listed.size,
            mtime_ns: listed.modified_ns,
            ctime_ns: listed.modified_ns,
        };
        Some(Node::new(RelPath::new(listed.key.as_str()).ok()?, NodeKind::File, FILE_MODE, stamp))
    }

    pub fn without(&self, is_left_out: impl Fn(&RelPath) -> bool) -> Self {
        let nodes: Vec<_> = self.nodes.iter().filter(|node| !is_left_out(&node.path)).cloned().collect();
        let listed = nodes.iter().filter_map(|node| self.objects.get_key_value(node.path.as_str()));
        let objects = listed.map(|(key, listed)| (key.clone(), listed.clone())).collect();
        Self { transfer: self.transfer.clone(), objects, recorded: Vec::new(), nodes, ..*self }
    }

    pub fn has(&self, key: &str) -> bool {
        self.objects.contains_key(key)
    }

    pub fn digest<'a>(&'a self, keys: impl IntoIterator<Item = &'a str>) -> Digest {
        let mut hasher = Hasher::default();
        for listed in keys.into_iter().filter_map(|key| self.objects.get(key)) {
            hasher.field(&listed.key);
            hasher.field(&listed.etag);
            hasher.update(listed.size.to_le_bytes());
            if listed.etag.is_empty() || listed.key == keys::LOCK {
                hasher.update(listed.modified_ns.to_le_bytes());
            }
        }
        hasher.finish()
    }

    pub fn lock_digest(&self) -> Option<Digest> {
        self.has(keys::LOCK).then(|| self.digest([keys::LOCK]))
    }
}

#[async_trait]
impl Tree for Listing {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn is_local(&self) -> bool {
        false
    }

    async fn read_range(&self, node: &Node, range: Range<u64>) -> Result<Vec<u8>> {
        let (key, length) = (node.path.as_str(), range.end - range.start);
        let is_listed = |etag: &str| {
            self.objects.get(key).is_some_and(|listed| listed.etag.is_empty() || listed.etag == etag)
        };
        let part = Some(range).filter(|_| length < node.stamp.size);
        match self
            .transfer
            .fetch_part(key, Read { range: part, unless: None }, node.stamp.size)
            .await
            .tolerate(Kind::Damaged)?
        {
            Some(Fetched::Found(bytes, etag)) if is_listed(&etag) && bytes.len() as u64 == length => {
                Ok(bytes)
            }
            _ => Err(changed(&self.transfer)),
        }
    }
}

pub fn changed(transfer: &Transfer) -> Error {
    Error::new(Kind::Changed, format!("{} changed while it was being read", transfer.url))
}
