//! Refuses YAML that is nested too deeply, before the deserializer sees it: that reads a whole document first,
//! in a time that grows with the square of the depth.

use saphyr_parser::{Event, Parser};

use crate::model::limits::YAML_DEPTH;

/// Text that our parser cannot read is passed on if it has at most this many brackets, which take the deserializer a
/// few milliseconds.
const UNMEASURED_BRACKETS: usize = 1000;

/// Other faults are left for the deserializer, whose messages name the key.
pub fn check(yaml: &str) -> Result<(), String> {
    let mut depth = 0;
    for event in Parser::new_from_str(yaml) {
        let line = match event {
            Ok((Event::SequenceStart(..) | Event::MappingStart(..), span)) => {
                depth += 1;
                span.start.line()
            }
            Ok((Event::SequenceEnd | Event::MappingEnd, _)) => {
                depth -= 1;
                continue;
            }
            Ok(_) => continue,
            // The scanner looks ahead, and so may meet its own limit before it has given us an event.
            Err(fault) if fault.info().contains("recursion limit") => {
                depth = usize::MAX;
                fault.marker().line()
            }
            // The two parsers differ in what they accept, and the rest of the text has not been measured.
            Err(fault) if yaml.matches(['[', '{']).count() > UNMEASURED_BRACKETS => {
                return Err(format!("line {}: {}", fault.marker().line(), fault.info()));
            }
            Err(_) => break,
        };
        if depth > YAML_DEPTH {
            return Err(format!(
                "line {line}: lists and mappings are nested more than {YAML_DEPTH} deep. To fix: close the brackets that are left open"
            ));
        }
    }
    Ok(())
}
