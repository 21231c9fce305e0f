//! The records of side files. They need no lease, and one that is damaged counts as absent.

use std::collections::{BTreeMap, BTreeSet};

use super::{Listing, Repo, reread};
use crate::error::{Kind, Result, Tolerate};
use crate::model::side::Record;
use crate::model::{document, keys, limits};
use crate::store::{Condition, Listed};

impl Repo {
    pub async fn side_record(&self, key: &str) -> Result<Option<Record>> {
        let place = keys::side_record(key);
        let read = || async {
            let bytes = self.transfer.read(&place, limits::INDEX_BYTES).await?;
            bytes.map(|bytes| document::decode::<Record>(&bytes, &self.url().place(&place))).transpose()
        };
        let record = reread(read).await.tolerate(Kind::Damaged)?.flatten();
        Ok(record.filter(|record| record.path.as_str() == key))
    }

    pub async fn write_side_record(&self, record: &Record) -> Result<()> {
        let key = keys::side_record(record.path.as_str());
        self.transfer.write(&key, document::encode_sealed(record)?, Condition::Always).await.map(drop)
    }

    /// Marks the side files that `is_abandoned` picks. Their keys stay.
    pub(super) async fn abandon_side_files(&self, is_abandoned: impl Fn(&Record) -> bool) -> Result<()> {
        let reads = Listing::take(&self.transfer).await?.recorded.into_iter().map(|listed| {
            let repo = self.clone();
            async move { repo.side_record(&listed.key).await }
        });
        let mut records: Vec<_> = self.transfer.each(reads).await?.into_iter().flatten().collect();
        records.retain(|record| !record.abandoned && is_abandoned(record));
        let writes = records.into_iter().map(|record| {
            let repo = self.clone();
            async move { repo.write_side_record(&Record { abandoned: true, ..record }).await }
        });
        self.transfer.each(writes).await.map(drop)
    }

    /// Takes out of `doomed` the keys that hold a side file by now, such as a log that a snapshot once had.
    pub(super) async fn spare_side_files(&self, doomed: &mut BTreeMap<String, Listed>) -> Result<()> {
        if doomed.is_empty() {
            return Ok(());
        }
        let records: BTreeSet<_> =
            self.transfer.list(keys::SIDE).await?.into_iter().map(|listed| listed.key).collect();
        let recorded = doomed.values().filter(|listed| records.contains(&keys::side_record(&listed.key)));
        for Listed { key, etag, size, .. } in recorded.cloned().collect::<Vec<_>>() {
            if self.side_record(&key).await?.is_some_and(|record| record.speaks_for(&etag, size)) {
                doomed.remove(&key);
            }
        }
        Ok(())
    }
}
