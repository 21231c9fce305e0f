//! A YAML value that may be a list or a mapping. It is turned into the text that the setting's flag
//! would take, so that both go through one parser.

use std::fmt;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::expand::{Lookup, expand};

pub struct Compound<'a, F> {
    pub lookup: Lookup<'a>,
    /// Otherwise it may be a mapping.
    pub is_list: bool,
    pub set: F,
}

fn expand_texts(value: &mut Value, lookup: Lookup) -> Result<(), String> {
    match value {
        Value::String(text) => expand(text, lookup).map(|expanded| *text = expanded),
        Value::Array(items) => items.iter_mut().try_for_each(|item| expand_texts(item, lookup)),
        Value::Object(fields) => fields.values_mut().try_for_each(|field| expand_texts(field, lookup)),
        _ => Ok(()),
    }
}

impl<'de, F: FnOnce(&str) -> Result<(), String>> DeserializeSeed<'de> for Compound<'_, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, F: FnOnce(&str) -> Result<(), String>> Visitor<'de> for Compound<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.is_list { "a pattern in quotes, or a list of them" } else { "text or a mapping" })
    }

    fn visit_str<E: Error>(self, written: &str) -> Result<(), E> {
        expand(written, self.lookup).and_then(|text| (self.set)(&text)).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        if !self.is_list {
            return Err(A::Error::invalid_type(serde::de::Unexpected::Seq, &self));
        }
        let items = Vec::<String>::deserialize(SeqAccessDeserializer::new(items))?;
        if items.is_empty() { Ok(()) } else { self.visit_str(&items.join("\n")) }
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<(), A::Error> {
        if self.is_list {
            return Err(A::Error::invalid_type(serde::de::Unexpected::Map, &self));
        }
        let mut value = Value::deserialize(MapAccessDeserializer::new(fields))?;
        expand_texts(&mut value, self.lookup)
            .and_then(|()| (self.set)(&value.to_string()))
            .map_err(A::Error::custom)
    }
}
