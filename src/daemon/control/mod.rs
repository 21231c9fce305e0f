//! The socket in a publisher's state directory, which carries lines of JSON. Whoever may write to the checkpoint
//! directory may use it, with no credentials.

mod client;
mod remote;
mod server;
mod wire;

pub use client::{flush, is_ready};
pub(super) use remote::Remote;
pub(super) use server::serve;
