//! sidecar.yaml. Each key and value is judged while the parser stands on it, so that a refusal
//! carries its line.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;

use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use super::compound::Compound;
use super::expand::{Lookup, expand};
use super::settings::{Layer, SETTINGS, Setting, Settings};
use super::url::StoreUrl;
use super::{Direction, SyncSpec};
use crate::error::{Error, Kind, Result};
use crate::model::{limits, text};

pub struct Config {
    pub settings: Settings,
    pub syncs: Vec<SyncSpec>,
}

/// `overrides` holds flags and variables, which win over the file.
pub fn parse(bytes: &[u8], file_name: &str, lookup: Lookup, overrides: &Layer) -> Result<Config> {
    let refuse = |fault: String| Error::new(Kind::Usage, format!("{file_name}: {fault}"));
    if bytes.len() as u64 > limits::CONFIG_BYTES {
        return Err(
            refuse("the file is larger than 1 MiB".into()).remedy("check that -c names the right file")
        );
    }
    let text = text::decode(bytes)
        .ok_or_else(|| refuse("the file is not UTF-8".into()).remedy("save it as UTF-8"))?;
    super::depth::check(&text).map_err(refuse)?;
    let top = Mapping { lookup, is_sync: false }.deserialize(serde_yaml::Deserializer::from_str(&text));
    let top = top.map_err(|cause| refuse(with_line_first(&cause, &text)))?;
    let spec = |(direction, dir, url, own): SyncBlock| SyncSpec {
        direction,
        dir,
        url,
        settings: Settings::standard(&[&top.layer, &own, overrides]),
    };
    let syncs: Vec<_> = top.syncs.into_iter().map(spec).collect();
    if syncs.is_empty() {
        return Err(refuse("there is nothing to sync".into())
            .remedy("add a `syncs:` list whose items have `publish: DIR` or `follow: DIR`, and `url: URL`"));
    }
    Ok(Config { settings: Settings::standard(&[&top.layer, overrides]), syncs })
}

/// Reads only `log_format`, so that the error for a file that is refused comes in the format that it asks for.
pub fn log_format_in(bytes: &[u8]) -> Layer {
    let (text, mut layer) = (text::decode(bytes).unwrap_or_default(), Layer::default());
    let written = text.lines().find_map(|line| line.strip_prefix("log_format:")?.split('#').next());
    if let Some((setting, written)) = Setting::named("log_format").zip(written) {
        // A bad value leaves the default.
        let _ = layer.set(setting, written.trim().trim_matches(['"', '\'']));
    }
    layer
}

fn with_line_first(cause: &serde_yaml::Error, text: &str) -> String {
    let Some(at) = cause.location() else { return cause.to_string() };
    let fault = cause.to_string().replacen(&format!(" at line {} column {}", at.line(), at.column()), "", 1);
    // The parser's words do not show what an editor hides, or what a paste brought along.
    let hint = match text.lines().nth(at.line().saturating_sub(1)).unwrap_or_default() {
        line if line.contains('\t') => ". To fix: replace the tab on that line with spaces",
        line if line.contains('\u{A0}') => {
            ". To fix: replace the no-break space on that line with a plain one"
        }
        line if line.starts_with("```") => ". To fix: remove the Markdown fence",
        _ => "",
    };
    format!("line {}: {fault}{hint}", at.line())
}

type SyncBlock = (Direction, PathBuf, StoreUrl, Layer);

#[derive(Default)]
struct Section {
    layer: Layer,
    syncs: Vec<SyncBlock>,
    side: Option<(Direction, PathBuf)>,
    url: Option<StoreUrl>,
}

/// The top level of the file, or one item of `syncs`.
#[derive(Clone, Copy)]
struct Mapping<'a> {
    lookup: Lookup<'a>,
    is_sync: bool,
}

impl Mapping<'_> {
    fn check_key(self, key: &str) -> Result<(), String> {
        let structure: &[&str] = if self.is_sync { &["publish", "follow", "url"] } else { &["syncs"] };
        let settings = SETTINGS.iter().filter(|setting| !(self.is_sync && setting.is_process_wide()));
        let valid: Vec<_> = structure.iter().copied().chain(settings.map(|setting| setting.name)).collect();
        match key {
            _ if valid.contains(&key) => Ok(()),
            _ if Setting::named(key).is_some() => {
                Err(format!("`{key}` covers all syncs; move it to the top level"))
            }
            "publish" | "follow" | "url" => Err(format!("`{key}` belongs in an item of the `syncs` list")),
            _ => Err(format!(
                "unknown key {key:?}; did you mean `{}`?",
                text::nearest(key, valid).unwrap_or_default()
            )),
        }
    }

    fn assign(self, block: &mut Section, key: &str, written: &str) -> Result<(), String> {
        let value = expand(written, self.lookup)?;
        if let Some(setting) = Setting::named(key) {
            return block.layer.set(setting, &value).map_err(|fault| format!("bad value: {fault}"));
        }
        match key {
            "url" => block.url = Some(value.parse()?),
            _ if block.side.is_some() => return Err("a sync has `publish` or `follow`, not both".into()),
            _ if value.trim().is_empty() || value.contains("://") => {
                return Err("expected a local directory; the store goes under `url`".into());
            }
            "publish" => block.side = Some((Direction::Publish, value.into())),
            _ => block.side = Some((Direction::Follow, value.into())),
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Mapping<'_> {
    type Value = Section;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Section, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Mapping<'_> {
    type Value = Section;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("`key: value` lines")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Section, A::Error> {
        let mut block = Section::default();
        let mut seen = HashSet::new();
        while let Some(key) = map.next_key_seed(Scalar(|written: &str| {
            let key = written.replace('-', "_");
            self.check_key(&key)?;
            if seen.insert(key.clone()) { Ok(key) } else { Err(format!("`{key}` is given twice")) }
        }))? {
            if key == "syncs" {
                block.syncs = map.next_value_seed(SyncList(self.lookup))?;
            } else if let Some(setting) = Setting::named(&key).filter(|s| s.is_list() || s.is_structured()) {
                let set = |text: &str| {
                    block.layer.set(setting, text).map_err(|fault| format!("bad value: {fault}"))
                };
                map.next_value_seed(Compound { lookup: self.lookup, setting, set })?;
            } else {
                map.next_value_seed(Scalar(|written: &str| self.assign(&mut block, &key, written)))?;
            }
        }
        match block {
            Section { side: None, .. } if self.is_sync => {
                Err(A::Error::custom("add `publish: DIR` or `follow: DIR`"))
            }
            Section { url: None, .. } if self.is_sync => {
                Err(A::Error::custom("add `url: s3://bucket/prefix`"))
            }
            block => Ok(block),
        }
    }
}

struct SyncList<'a>(Lookup<'a>);

impl<'de> DeserializeSeed<'de> for SyncList<'_> {
    type Value = Vec<SyncBlock>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for SyncList<'_> {
    type Value = Vec<SyncBlock>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list, with `- ` before each sync")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut syncs = Vec::new();
        while let Some(block) = items.next_element_seed(Mapping { lookup: self.0, is_sync: true })? {
            syncs.extend(
                block.side.zip(block.url).map(|((direction, dir), url)| (direction, dir, url, block.layer)),
            );
        }
        Ok(syncs)
    }
}

/// Hands a scalar, as it was written, to a function that may refuse it.
struct Scalar<F>(F);

impl<'de, T, F: FnOnce(&str) -> Result<T, String>> DeserializeSeed<'de> for Scalar<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for Scalar<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: serde::de::Error>(self, written: &str) -> Result<T, E> {
        (self.0)(written).map_err(E::custom)
    }
}
