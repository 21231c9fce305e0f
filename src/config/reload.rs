//! The `reload` setting: a list of HTTP requests, given in full or by the name of an engine. A list that parses can be
//! sent, whatever is filled into it.

use std::collections::BTreeMap;

use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::values;

/// What stands in braces for something of the installed checkpoint.
pub const FIELDS: [&str; 4] = ["name", "path", "step", "commit"];
/// Many more than any engine needs.
const MOST_REQUESTS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HookRequest {
    pub url: String,
    /// POST, unless it is given.
    pub method: Option<String>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    pub body: Option<Value>,
    /// Fields that the reply must have, with these values.
    #[serde(default)]
    pub expect: Map<String, Value>,
    /// It is sent after all the others, also if one of them has failed.
    #[serde(default)]
    pub always: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Reload {
    #[serde(default)]
    address: String,
    /// The remedy for a 404.
    pub if_missing: Option<String>,
    pub requests: Vec<HookRequest>,
}

impl HookRequest {
    pub fn method(&self) -> Result<Method, String> {
        let name = self.method.as_deref().unwrap_or("POST").to_uppercase();
        name.parse().map_err(|_| format!("{name:?} is no HTTP method"))
    }

    pub fn names_checkpoint(&self) -> bool {
        let text = format!("{}{}", self.url, self.body.as_ref().unwrap_or(&Value::Null));
        FIELDS.iter().any(|field| text.contains(&format!("{{{field}}}")))
    }

    fn check(&self) -> Result<(), String> {
        let filled =
            FIELDS.iter().fold(self.url.clone(), |url, field| url.replace(&format!("{{{field}}}"), "0"));
        values::web_address(&filled)?;
        self.method()?;
        let is_bad = |(name, value): &(&String, &String)| {
            name.parse::<HeaderName>().is_err() || value.parse::<HeaderValue>().is_err()
        };
        self.headers
            .iter()
            .find(is_bad)
            .map_or(Ok(()), |(name, _)| Err(format!("the header {name:?} cannot be sent")))
    }
}

impl Reload {
    pub fn parse(text: &str) -> Result<Self, String> {
        let reload = if text.starts_with(['[', '{']) { Self::listed(text)? } else { Self::of_engine(text)? };
        if !(1..=MOST_REQUESTS).contains(&reload.requests.iter().filter(|request| !request.always).count())
            || reload.requests.len() > MOST_REQUESTS
        {
            return Err(format!("expected 1 to {MOST_REQUESTS} requests, and not `always` on all of them"));
        }
        for (request, number) in reload.requests.iter().zip(1..) {
            request.check().map_err(|fault| format!("request {number}: {fault}"))?;
        }
        Ok(reload)
    }

    fn listed(text: &str) -> Result<Self, String> {
        let requests = serde_json::from_str(text)
            .and_then(serde_json::from_value)
            .map_err(|cause| format!("expected a list of requests, each with a `url`: {cause}"))?;
        Ok(Self { requests, ..Self::default() })
    }

    fn of_engine(text: &str) -> Result<Self, String> {
        let engines: BTreeMap<String, Self> =
            serde_yaml::from_str(include_str!("engines.yaml")).map_err(|cause| cause.to_string())?;
        let (name, address) =
            text.split_once('=').map_or((text, None), |(name, address)| (name, Some(address)));
        let choices: Vec<_> = engines.iter().map(|(name, engine)| (name.as_str(), engine)).collect();
        let mut engine = values::choice(name.trim(), &choices)
            .map_err(|fault| format!("{fault}, as in vllm=http://localhost:8000, or a list of requests"))?
            .clone();
        let address = values::endpoint(address.map_or(&engine.address, str::trim))?;
        // Clients of the OpenAI API are given that address, and these requests lie beside it.
        let address = address.trim_end_matches("/v1");
        engine.requests.iter_mut().for_each(|request| request.url = request.url.replace("{engine}", address));
        Ok(engine)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_has_its_usual_address_unless_one_is_given() {
        let first = |text| Reload::parse(text).unwrap().requests.remove(0).url;
        assert_eq!(first("vllm"), "http://localhost:8000/pause?mode=keep");
        assert_eq!(first("SGLang"), "http://localhost:30000/update_weights_from_disk");
        assert_eq!(first("vllm=https://gpu:9/llm/v1/"), "https://gpu:9/llm/pause?mode=keep");
    }

    #[test]
    fn a_list_that_could_not_be_sent_is_refused() {
        let fault = |text| Reload::parse(text).unwrap_err();
        assert!(fault("vlm").contains("did you mean `vllm`"));
        assert!(fault("vllm=localhost:8000").contains("http://"));
        assert!(fault("[]").contains("1 to 32"));
        assert!(fault(r#"[{"url": "http://a/", "always": true}]"#).contains("1 to 32"));
        assert!(fault(r#"[{"url": "http://a/", "bdy": 1}]"#).contains("unknown field `bdy`"));
        assert!(fault(r#"[{"url": "http://a/"}, {"url": "/resume"}]"#).starts_with("request 2"));
        assert!(fault(r#"[{"url": "http://a/", "headers": {"x": "a\nb"}}]"#).contains("header"));
    }
}
