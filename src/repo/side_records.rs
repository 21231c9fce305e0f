//! The records of side files. They need no lease, and one that is damaged counts as absent.

use std::collections::{BTreeMap, BTreeSet};

use super::prefix::{REREAD, Repo};
use crate::error::{Kind, Result, Tolerate};
use crate::model::side::Record;
use crate::model::{document, keys, limits};
use crate::store::Listed;

pub async fn read(repo: &Repo, key: &str) -> Result<Option<Record>> {
    let place = keys::side_record(key);
    let attempt = || async {
        let bytes = repo.transfer.read(&place, limits::INDEX_BYTES).await?;
        bytes.map(|bytes| document::decode::<Record>(&bytes, &repo.url().place(&place))).transpose()
    };
    let record = REREAD.run(attempt).await.tolerate(Kind::Damaged)?.flatten();
    Ok(record.filter(|record| record.path.as_str() == key))
}

/// Takes out of `doomed` the keys that hold a side file by now, such as a log that a snapshot once had.
pub async fn spare_side_files(repo: &Repo, doomed: &mut BTreeMap<String, Listed>) -> Result<()> {
    if doomed.is_empty() {
        return Ok(());
    }
    let records: BTreeSet<_> =
        repo.transfer.list(keys::SIDE).await?.into_iter().map(|listed| listed.key).collect();
    let recorded = doomed.values().filter(|listed| records.contains(&keys::side_record(&listed.key)));
    for Listed { key, etag, size, .. } in recorded.cloned().collect::<Vec<_>>() {
        if read(repo, &key).await?.is_some_and(|record| record.speaks_for(&etag, size)) {
            doomed.remove(&key);
        }
    }
    Ok(())
}
