//! Errors as DeepRacer's `simapp_exception` line: Python's separators, ASCII only, every value a string.

use std::fmt::{self, Write};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::registry::LookupSpan;

/// DeepRacer's name for all that its S3 code raises.
const EXCEPTION_TYPE: &str = "s3_datastore.exceptions";

/// Other events go to the format inside.
pub struct Simapp<F>(pub F);

#[derive(Default)]
struct EventFields {
    message: String,
    code: u64,
}

impl Visit for EventFields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "code" {
            self.code = value;
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if field.name() == "message" {
            self.message = format!("{value:?}");
        }
    }
}

fn quoted(text: &str) -> String {
    let mut ascii = String::new();
    for unit in serde_json::Value::from(text).to_string().encode_utf16() {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => ascii.push(byte.into()),
            None => drop(write!(ascii, "\\u{unit:04x}")),
        }
    }
    ascii
}

impl<S, N, F> FormatEvent<S, N> for Simapp<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let source = event.metadata();
        if *source.level() != Level::ERROR {
            return self.0.format_event(context, writer, event);
        }
        let mut fields = EventFields::default();
        event.record(&mut fields);
        let file = source.file().unwrap_or_default().rsplit('/').next().unwrap_or_default();
        let pairs = [
            ("date", chrono::Local::now().format("%Y-%m-%d %H:%M:%S%.6f").to_string()),
            ("function", format!("{file}::{}::{}", env!("CARGO_PKG_NAME"), source.line().unwrap_or(0))),
            ("message", fields.message),
            ("exceptionType", EXCEPTION_TYPE.into()),
            ("eventType", if fields.code == 400 { "user_error" } else { "system_error" }.into()),
            ("errorCode", fields.code.to_string()),
        ];
        let pairs = pairs.map(|(name, value)| format!("\"{name}\": {}", quoted(&value)));
        writeln!(writer, "{{\"simapp_exception\": {{{}}}}}", pairs.join(", "))
    }
}
