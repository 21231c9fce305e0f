//! What `Store` promises, checked against each implementation.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::join_all;

use super::directory::Directory;
use super::memory::Memory;
use super::s3::S3;
use super::{Condition, Etag, Origin, Part, Payload, Read, Store};
use crate::config::Settings;
use crate::disk::access::Readers;
use crate::error::{Kind, Result};
use crate::model::digest::Digest;
use crate::model::limits::MIN_PART_BYTES;
use crate::servers::{ACCESS_KEY, SECRET_KEY, Server};

async fn put(store: &dyn Store, key: &str, bytes: &[u8], condition: Condition) -> Result<Etag> {
    let put = || store.put(key, Payload::from_bytes(bytes.to_vec()), condition.clone());
    match put().await {
        // MinIO refuses a write before it has read the body, and the reset may overtake the reply.
        Err(error) if error.kind == Kind::Unreachable => put().await,
        outcome => outcome,
    }
}

async fn get(store: &dyn Store, key: &str, read: Read) -> Result<Vec<u8>> {
    Ok(store.get(key, read).await?.unwrap().body.try_collect::<Vec<_>>().await?.concat())
}

async fn keys(store: &dyn Store, prefix: &str) -> Vec<String> {
    let (mut keys, mut after) = (Vec::new(), None);
    loop {
        let page = store.list(prefix, after).await.unwrap();
        keys.extend(page.objects.into_iter().map(|listed| listed.key));
        after = page.next;
        if after.is_none() {
            keys.sort();
            return keys;
        }
    }
}

async fn reads_give_what_was_written(store: &dyn Store) {
    for (key, bytes) in [("read/a b+c=d%20é", b"0123456789".as_slice()), ("read/empty", b"")] {
        let etag = put(store, key, bytes, Condition::Always).await.unwrap();
        assert!(!etag.is_empty() && !etag.contains('"'), "{etag}");
        assert_eq!(get(store, key, Read::default()).await.unwrap(), bytes);
        assert_eq!(store.stat(key).await.unwrap().size, bytes.len() as u64);
        assert!(store.get(key, Read { range: None, unless: Some(etag) }).await.unwrap().is_none());
        assert!(store.get(key, Read { range: None, unless: Some("other".into()) }).await.unwrap().is_some());
    }
    let ranged = |range| Read { range: Some(range), unless: None };
    assert_eq!(get(store, "read/a b+c=d%20é", ranged(2..5)).await.unwrap(), b"234");
    assert_eq!(store.get("read/a b+c=d%20é", ranged(2..5)).await.unwrap().unwrap().size, 10);
    assert_eq!(get(store, "read/a b+c=d%20é", ranged(10..12)).await.unwrap_err().kind, Kind::Damaged);
    store.copy("read/a b+c=d%20é", "read/copy").await.unwrap();
    assert_eq!(get(store, "read/copy", Read::default()).await.unwrap(), b"0123456789");
    assert_eq!(keys(store, "read/").await, ["read/a b+c=d%20é", "read/copy", "read/empty"]);
    assert_eq!(keys(store, "read/co").await, ["read/copy"]);
}

async fn an_absent_key_is_missing(store: &dyn Store) {
    put(store, "gone/key", b"x", Condition::Always).await.unwrap();
    store.delete("gone/key").await.unwrap();
    store.delete("gone/key").await.unwrap();
    assert_eq!(get(store, "gone/key", Read::default()).await.unwrap_err().kind, Kind::Missing);
    assert_eq!(store.stat("gone/key").await.unwrap_err().kind, Kind::Missing);
    assert_eq!(store.copy("gone/key", "gone/copy").await.unwrap_err().kind, Kind::Missing);
    assert!(keys(store, "gone/").await.is_empty());
}

async fn conditions_hold(store: &dyn Store) {
    let first = put(store, "swap", b"1", Condition::Absent).await.unwrap();
    assert_eq!(put(store, "swap", b"x", Condition::Absent).await.unwrap_err().kind, Kind::Conflict);
    assert_eq!(put(store, "swap", b"x", Condition::Impossible).await.unwrap_err().kind, Kind::Conflict);
    put(store, "swap", b"2", Condition::Matches(first.clone())).await.unwrap();
    assert_eq!(put(store, "swap", b"x", Condition::Matches(first)).await.unwrap_err().kind, Kind::Conflict);
    assert_eq!(get(store, "swap", Read::default()).await.unwrap(), b"2");
}

async fn parts_join_in_order_and_appear_at_once(store: &dyn Store) {
    let bytes: Vec<u8> = (0..MIN_PART_BYTES + 7).map(|n| (n % 251) as u8).collect();
    let parts = [
        Part { number: 1, range: 0..MIN_PART_BYTES },
        Part { number: 2, range: MIN_PART_BYTES..MIN_PART_BYTES + 7 },
    ];
    let (upload, copy) = (
        store.start_upload("large", Origin::File(Readers::Anyone)).await.unwrap(),
        store.start_upload("large-copy", Origin::File(Readers::Anyone)).await.unwrap(),
    );
    let mut etags = Vec::new();
    for part in parts.iter().rev() {
        let payload = Payload::from_bytes(bytes[part.range.start as usize..part.range.end as usize].to_vec());
        etags.insert(0, store.put_part(&upload, part, payload).await.unwrap());
    }
    assert_eq!(store.stat("large").await.unwrap_err().kind, Kind::Missing);
    store.finish_upload(&upload, &etags, Condition::Absent).await.unwrap();
    for (part, etag) in parts.iter().zip(&mut etags) {
        *etag = store.copy_part(&copy, part, "large").await.unwrap();
    }
    store.finish_upload(&copy, &etags, Condition::Always).await.unwrap();
    assert!(get(store, "large-copy", Read::default()).await.unwrap() == bytes);
}

async fn listings_go_past_one_page(store: &dyn Store) {
    let names: Vec<_> = (0..1005).map(|n| format!("many/{n:04}")).collect();
    for batch in names.chunks(32) {
        join_all(batch.iter().map(|key| async { put(store, key, b"", Condition::Always).await.unwrap() }))
            .await;
    }
    assert_eq!(keys(store, "many/").await, names);
}

async fn conforms(store: &dyn Store) {
    reads_give_what_was_written(store).await;
    an_absent_key_is_missing(store).await;
    conditions_hold(store).await;
    parts_join_in_order_and_appear_at_once(store).await;
    listings_go_past_one_page(store).await;
}

/// What the in-process S3 server does not promise: it neither serialises conditions nor lists uploads.
async fn conforms_fully(store: Arc<dyn Store>) {
    conforms(&*store).await;
    let mut etag = put(&*store, "race", b"start", Condition::Absent).await.unwrap();
    for round in 0..20 {
        let contend = |writer: u8| {
            let (store, etag) = (store.clone(), etag.clone());
            tokio::spawn(
                async move { put(&*store, "race", &[round, writer], Condition::Matches(etag)).await },
            )
        };
        let mut winners: Vec<_> =
            join_all((0..8).map(contend)).await.into_iter().flat_map(Result::unwrap).collect();
        assert_eq!(winners.len(), 1, "round {round}");
        etag = winners.remove(0);
    }

    let upload = store.start_upload("race", Origin::File(Readers::Anyone)).await.unwrap();
    let part =
        store.put_part(&upload, &Part { number: 1, range: 0..1 }, Payload::from_bytes("x")).await.unwrap();
    assert_eq!(
        store.finish_upload(&upload, &[part], Condition::Absent).await.unwrap_err().kind,
        Kind::Conflict
    );
    let unfinished = store.uploads("race").await.unwrap();
    assert_eq!(unfinished.len(), 1);
    store.abort_upload(&unfinished[0]).await.unwrap();
    store.abort_upload(&upload).await.unwrap();
    assert!(store.uploads("race").await.unwrap().is_empty());

    let mut spoiled = Payload::from_bytes("bytes");
    spoiled.sha256 = Digest::of("other bytes");
    assert_eq!(store.put("spoiled", spoiled, Condition::Always).await.unwrap_err().kind, Kind::Unreachable);
    assert_eq!(store.stat("spoiled").await.unwrap_err().kind, Kind::Missing);
}

fn on_s3<F: Future>(server: Server, suite: impl FnOnce(Arc<dyn Store>) -> F) {
    let settings = Settings {
        endpoint: Some(server.endpoint()),
        region: Some("us-east-1".into()),
        ..Settings::standard(&[])
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        suite(Arc::new(
            S3::with_keys((ACCESS_KEY, SECRET_KEY), server.bucket, "a prefix/", &settings).await.unwrap(),
        ))
        .await;
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    conforms_fully(Arc::new(Memory::default())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn directory() {
    let root = tempfile::tempdir().unwrap();
    conforms_fully(Arc::new(Directory::new(&root.path().join("store")))).await;
}

#[test]
fn in_process_s3() {
    on_s3(Server::in_process(), async |store| conforms(&*store).await);
}

#[test]
#[ignore = "needs MinIO"]
fn minio() {
    on_s3(Server::minio(), conforms_fully);
}
