//! `${VAR}` and `${VAR:-default}` in one YAML value. Expansion follows parsing, so a variable's
//! text can never add structure, and is never expanded again.

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Deeper nesting than anyone writes; it bounds the recursion.
const MAX_DEPTH: usize = 16;

pub fn expand(text: &str, lookup: Lookup) -> Result<String, String> {
    expand_nested(text, lookup, 0)
}

fn expand_nested(mut text: &str, lookup: Lookup, depth: usize) -> Result<String, String> {
    if depth > MAX_DEPTH {
        return Err(format!("defaults are nested more than {MAX_DEPTH} deep"));
    }
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (reference, rest) =
            split_at_closing_brace(after).ok_or("a `${` has no `}`; write `$${` for a literal one")?;
        expanded.push_str(&resolve(reference, lookup, depth)?);
        text = rest;
    }
    Ok(expanded + text)
}

fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let (end, _) = text.char_indices().find(|(_, c)| {
        open += i32::from(*c == '{') - i32::from(*c == '}');
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

fn resolve(reference: &str, lookup: Lookup, depth: usize) -> Result<String, String> {
    let (name, default) =
        reference.split_once(":-").map_or((reference, None), |(name, rest)| (name, Some(rest)));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err("expected ${NAME} or ${NAME:-default}".into());
    }
    match (lookup(name).filter(|value| !value.is_empty()), default) {
        (Some(value), _) => Ok(value),
        (None, Some(default)) => expand_nested(default, lookup, depth + 1),
        (None, None) => {
            Err(format!("the variable {name} is unset or empty; set it, or write ${{{name}:-default}}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String, String> {
        let variables = [("A", "a"), ("EMPTY", ""), ("SLY", "${A}")];
        expand(text, &|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn variables_and_defaults_expand_once() {
        assert_eq!(expanded("s3://${A}/${B:-dev}/${EMPTY:-e}${B:-}").unwrap(), "s3://a/dev/e");
        assert_eq!(expanded("${B:-x/${A}/y}").unwrap(), "x/a/y");
        assert_eq!(expanded("$A $${A} ${SLY}").unwrap(), "$A ${A} ${A}");
    }

    #[test]
    fn a_missing_variable_is_named() {
        assert!(expanded("${BUCKET}").unwrap_err().contains("BUCKET"));
        assert!(expanded("${EMPTY}").unwrap_err().contains("EMPTY"));
        assert!(expanded("${A").is_err());
    }
}
