//! Wall-clock instants, for people and for courtesy periods. No lease depends on them.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// 9999-12-31T23:59:59Z, the last instant that RFC 3339 can write.
const LAST_MILLISECOND: u64 = 253_402_300_799_000;

/// Two ticks of the coarsest kernel clock (100 Hz). Files are stamped by a clock that may be this far
/// behind, and a write within one tick of the last moves no stamp.
pub const CLOCK_TICKS: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Timestamp(u64);

impl Timestamp {
    pub fn now() -> Self {
        Self::from_nanos(now_nanos())
    }

    pub fn from_nanos(nanos: i64) -> Self {
        Self(u64::try_from(nanos / 1_000_000).unwrap_or(0))
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub fn age(self) -> Duration {
        Self::now().since(self)
    }
}

/// How old a file's stamp is, as a shortcut for watching it that long. Unit tests get no shortcut,
/// since the simulation's timing must not depend on the wall clock.
pub fn known_age(stamp_ns: i64) -> Duration {
    if cfg!(test) { Duration::ZERO } else { Timestamp::from_nanos(stamp_ns).age() }
}

pub fn now_nanos() -> i64 {
    nanos(SystemTime::now())
}

fn nanos(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| i64::try_from(since.as_nanos()).unwrap_or(i64::MAX))
}

/// Rounds to what a person would say: milliseconds below a second, whole seconds above.
pub fn spoken(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(match duration.as_secs() {
        0 => Duration::from_millis(duration.subsec_millis().into()),
        seconds => Duration::from_secs(seconds),
    })
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(self.0.min(LAST_MILLISECOND)))
            .fmt(f)
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for Timestamp {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_rfc3339(&text).map(|time| Self::from_nanos(nanos(time)))
    }
}
