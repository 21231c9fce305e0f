//! Tells files written before a moment from those written after it. Linux stamps files by a clock that
//! moves only at each tick, so a file written just after a moment can carry a time before it.

use crate::error::Result;
use crate::model::time;

/// Takes a tick or two. Files written before the call are stamped before the result, and files
/// written after it are not. The result is by the steady clock.
pub async fn watershed_ns() -> Result<i64> {
    let now = time::now_nanos();
    #[cfg(target_os = "linux")]
    super::blocking(move || await_tick(now)).await?;
    Ok(time::to_steady(now))
}

#[cfg(target_os = "linux")]
fn await_tick(moment_ns: i64) -> Result<()> {
    use std::time::Duration;

    use nix::sys::time::TimeValLike;
    use nix::time::ClockId;

    /// The wait ends after about a second, in case the clock has been set back.
    const MOST_LOOKS: usize = 2000;
    const PAUSE: Duration = Duration::from_micros(500);

    let is_behind =
        || ClockId::CLOCK_REALTIME_COARSE.now().is_ok_and(|now| now.num_nanoseconds() < moment_ns);
    (0..MOST_LOOKS).take_while(|_| is_behind()).for_each(|_| std::thread::sleep(PAUSE));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::scan;

    #[tokio::test]
    async fn files_written_just_before_and_just_after_fall_on_either_side() {
        let dir = tempfile::tempdir().unwrap();
        let written = |name: String| {
            std::fs::write(dir.path().join(&name), "weights").unwrap();
            scan::stamp(&dir.path().join(name).metadata().unwrap()).ctime_ns
        };
        for round in 0..20 {
            let times = [
                written(format!("before-{round}")),
                watershed_ns().await.unwrap(),
                written(format!("after-{round}")),
            ];
            assert!(times[0] < times[1] && times[1] <= times[2], "{times:?}");
        }
    }
}
