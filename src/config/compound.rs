//! A YAML value that may be a list or a mapping. It is turned into the text that the setting's flag
//! would take, so that both go through one parser.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::expand::{Lookup, expand};
use super::settings::Setting;

pub struct Compound<'a, F> {
    pub lookup: Lookup<'a>,
    pub setting: &'static Setting,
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

impl<F: FnOnce(&str) -> Result<(), String>> Compound<'_, F> {
    fn set_items(self, items: Vec<String>) -> Result<(), String> {
        let items: Vec<_> = items.iter().map(|item| expand(item, self.lookup)).collect::<Result<_, _>>()?;
        match items.iter().any(|item| self.setting.has_pairs() && item.trim().contains('\n')) {
            true => Err("a path or a URL cannot hold a line break".into()),
            false if items.is_empty() => Ok(()),
            false => (self.set)(&items.join("\n")),
        }
    }

    fn set_json(self, mut value: Value) -> Result<(), String> {
        expand_texts(&mut value, self.lookup).and_then(|()| (self.set)(&value.to_string()))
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
        f.write_str(match self.setting {
            setting if setting.has_pairs() => "a mapping from paths to URLs",
            setting if setting.is_list() => "a value in quotes, or a list of them",
            _ => "text or a mapping",
        })
    }

    fn visit_str<E: Error>(self, written: &str) -> Result<(), E> {
        expand(written, self.lookup).and_then(|text| (self.set)(&text)).map_err(E::custom)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        if !self.setting.is_list() {
            return self
                .set_json(Value::deserialize(SeqAccessDeserializer::new(items))?)
                .map_err(A::Error::custom);
        }
        let items = Vec::<String>::deserialize(SeqAccessDeserializer::new(items))?;
        self.set_items(items).map_err(A::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<(), A::Error> {
        if self.setting.has_pairs() {
            let pairs = BTreeMap::<String, String>::deserialize(MapAccessDeserializer::new(fields))?;
            let items = pairs.into_iter().map(|(key, value)| format!("{key}={value}")).collect();
            return self.set_items(items).map_err(A::Error::custom);
        }
        if self.setting.is_list() {
            return Err(A::Error::invalid_type(serde::de::Unexpected::Map, &self));
        }
        self.set_json(Value::deserialize(MapAccessDeserializer::new(fields))?).map_err(A::Error::custom)
    }
}
