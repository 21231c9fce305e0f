//! Sorts the SDK's failures into our kinds. Only a plain "no such key" is ever `Missing`, so no
//! failure can pass for an empty prefix. Messages hold no request headers, and so no credentials.

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

use crate::error::{Error, Kind};
use crate::model::text::printable;
use crate::store::web::causes;

const CREDENTIALS: &str = "check the credentials: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the role of the pod or host";
/// How the codes begin with which S3, KMS behind it, and their look-alikes ask for fewer requests.
const THROTTLING: [&str; 5] =
    ["SlowDown", "Throttl", "KMS.Throttl", "RequestLimitExceeded", "TooManyRequests"];

pub fn classify<E>(failure: &SdkError<E, HttpResponse>, doing: &str, server: &str) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let Some(response) = failure.raw_response() else { return unanswered(&causes(failure), doing, server) };
    let (status, code) = (response.status().as_u16(), failure.code().unwrap_or_default());
    let said = [code, failure.message().unwrap_or_default()].join(": ");
    let said = printable(said.trim_matches([':', ' ']));
    let error =
        |kind| Error::new(kind, format!("cannot {doing}: {server} answered {status} {said}").trim_end());
    match (status, code) {
        (_, "NoSuchBucket") => error(Kind::Refused)
            .remedy("correct its name in the URL, or create the bucket, as --create-bucket does"),
        // A reply to HEAD has no body, and the SDK then says NotFound.
        (404, "NoSuchKey" | "NoSuchUpload" | "NotFound") => error(Kind::Missing),
        (412, _) => error(Kind::Conflict),
        (416, _) => error(Kind::Damaged),
        (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "InvalidTokenId") => {
            error(Kind::Refused).remedy(CREDENTIALS)
        }
        (_, "ExpiredToken" | "TokenRefreshRequired") => {
            error(Kind::Unreachable).remedy("renew the credentials")
        }
        (_, "RequestTimeTooSkewed") => error(Kind::Unreachable).remedy("set this machine's clock"),
        (301 | 307, _) | (_, "AuthorizationHeaderMalformed") => {
            let region = response.headers().get("x-amz-bucket-region").unwrap_or("the bucket's region");
            error(Kind::Refused).remedy(format!("set AWS_REGION to {}", printable(region)))
        }
        (401 | 403, _) => error(Kind::Refused).remedy(
            "check the credentials, and allow them s3:ListBucket and s3:GetObject, and for a publisher \
             s3:PutObject and s3:DeleteObject; `ckpt-sync check` tries each",
        ),
        (_, "InvalidStorageClass") => {
            error(Kind::Refused).remedy("give --storage-class a class that this store has")
        }
        (507, _) => error(Kind::Refused).remedy("the store is full; free some space, or set --keep"),
        (501, _) => error(Kind::Refused).remedy("this store lacks a feature; see docs/stores.md"),
        (429, _) => error(Kind::Throttled),
        // MinIO adds Read or Write to S3's code.
        _ if THROTTLING.iter().any(|start| code.starts_with(start)) => error(Kind::Throttled),
        // A success that the SDK could not read, or that held an error, is as unclear as no answer.
        (200..=299 | 408 | 409 | 500.., _)
        | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest" | "XAmzContentSHA256Mismatch") => {
            error(Kind::Unreachable)
        }
        (_, "") => error(Kind::Refused).remedy("check that the endpoint is an S3 server's API port"),
        _ => error(Kind::Refused),
    }
}

fn unanswered(cause: &str, doing: &str, server: &str) -> Error {
    let lower = cause.to_lowercase();
    if lower.contains("no credentials found") || lower.contains("no providers in chain") {
        Error::new(Kind::Refused, format!("cannot {doing}: no AWS credentials were found"))
            .remedy(CREDENTIALS)
    } else if lower.contains("credential") {
        Error::new(Kind::Unreachable, format!("cannot {doing}: {cause}")).remedy(CREDENTIALS)
    } else {
        let remedy = if lower.contains("certificate") {
            "install the system's CA certificates, or point AWS_CA_BUNDLE at the certificate of the server's CA"
        } else {
            "check that the server is up, and the endpoint (AWS_ENDPOINT_URL) and any proxy are right"
        };
        Error::new(Kind::Unreachable, format!("cannot {doing}: {server} is unreachable: {cause}"))
            .remedy(remedy)
    }
}
