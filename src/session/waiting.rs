//! Says what a long wait is for.

use std::convert::Infallible;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::sleep;

use crate::model::time::spoken;
use crate::transfer::Transfer;

/// A wait that is shorter than this needs no explanation.
const FIRST_LINE_AFTER: Duration = Duration::from_secs(3);

const LINE_EVERY: Duration = Duration::from_secs(10);

/// Logs what we are waiting for, for as long as it is polled.
pub async fn keep_saying(awaited: impl Fn() -> String) -> Infallible {
    sleep(FIRST_LINE_AFTER).await;
    loop {
        tracing::info!("still waiting for {}", awaited());
        sleep(LINE_EVERY).await;
    }
}

/// What keeps an upload from ending.
pub fn holdup(transfer: &Transfer) -> String {
    let (stall, missing) = (transfer.longest_stall(), transfer.vitals.readings().missing.clone());
    match (transfer.meter.failing(), transfer.vitals.readings().alarm.clone(), transfer.bytes_left()) {
        (Some(error), ..) => error.to_string(),
        (_, Some(alarm), _) => alarm,
        _ if stall >= FIRST_LINE_AFTER => format!("the store has not answered for {}", spoken(stall)),
        (.., left @ 1..) => format!("{} left to send", ByteSize(left)),
        _ if !missing.is_empty() => format!("it needs the share of {missing}"),
        _ => "a save is still being written, or side files or another node's share are on their way".into(),
    }
}
