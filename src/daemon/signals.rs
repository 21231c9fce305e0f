//! The signals that we pass on to the command. Three of them also mean that we should stop.

use std::task::Poll;

use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

use super::processes::Handlers;
use crate::config::SIGNALS;
use crate::error::{Error, Kind, Result};

pub struct Signals(Vec<(Signal, unix::Signal)>);

pub fn is_stop(signal: Signal) -> bool {
    matches!(signal, Signal::SIGTERM | Signal::SIGINT | Signal::SIGQUIT)
}

/// As a shell reports a process that this signal killed.
pub fn exit_code_for(signal: Signal) -> u8 {
    128 + signal as u8
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let listen =
            |signal: Signal| unix::signal(SignalKind::from_raw(signal as i32)).map(|stream| (signal, stream));
        // Under nohup, a handler of ours would take that protection from the command.
        let streams = SIGNALS
            .into_iter()
            .filter(|signal| *signal != Signal::SIGHUP || !Handlers::of("self").ignore(*signal))
            .map(listen);
        let streams = streams.collect::<std::io::Result<_>>();
        streams
            .map(Self)
            .map_err(|cause| Error::new(Kind::Other, format!("cannot listen for signals: {cause}")))
    }

    pub async fn next(&mut self) -> Signal {
        std::future::poll_fn(|cx| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub async fn next_stop(&mut self) -> Signal {
        loop {
            let signal = self.next().await;
            if is_stop(signal) {
                return signal;
            }
        }
    }
}
