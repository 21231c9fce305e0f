//! Globs over relative paths. `*` stays within one name, `**` crosses folders, and `{step}`, `{rank}`
//! and `{ranks}` each stand for a number.

use std::fmt;
use std::sync::OnceLock;

use globset::GlobBuilder;
use regex::bytes::Regex;

const NUMBERS: [&str; 3] = ["step", "rank", "ranks"];

#[derive(Clone)]
pub struct Pattern {
    text: String,
    expression: String,
    /// Most patterns are never needed in a run, so each is compiled at its first use.
    regex: OnceLock<Option<Regex>>,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let refuse = |fault: &dyn fmt::Display| format!("the pattern {text:?} {fault}");
        let relative = text.trim_start_matches("./").trim_end_matches('/');
        if relative.split('/').any(|name| matches!(name, "" | "..")) {
            return Err(refuse(&"is not a relative path"));
        }
        let token = |number: &str| format!("NUMBER{number}NUMBER");
        let mut glob = relative.to_owned();
        for number in NUMBERS {
            let placeholder = format!("{{{number}}}");
            if glob.matches(&placeholder).count() > 1 {
                return Err(refuse(&format!("has {placeholder} twice")));
            }
            glob = glob.replace(&placeholder, &token(number));
        }
        let mut braced = glob.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        if let Some(word) = braced.find(|inside| !inside.contains(',')) {
            return Err(refuse(&format!("has {{{word}}}; the numbers are {{step}}, {{rank}} and {{ranks}}")));
        }
        let glob = GlobBuilder::new(&glob).literal_separator(true).empty_alternates(true).build();
        let glob = glob.map_err(|cause| refuse(&format!("is no glob: {}", cause.kind())))?;
        // A greedy `*` would leave a number only its last digit.
        let mut expression = glob.regex().replace("[^/]*", "[^/]*?").replacen("(?-u)", "(?s-u)", 1);
        for number in NUMBERS {
            expression = expression.replace(&token(number), &format!("(?<{number}>[0-9]+)"));
        }
        Ok(Self { text: relative.into(), expression, regex: OnceLock::new() })
    }

    /// For a user's pattern, which may be too large to compile.
    pub fn checked(self) -> Result<Self, String> {
        if self.regex().is_none() {
            Err(format!("the pattern {:?} is too complex", self.text))
        } else {
            Ok(self)
        }
    }

    fn regex(&self) -> Option<&Regex> {
        self.regex.get_or_init(|| Regex::new(&self.expression).ok()).as_ref()
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn matches(&self, path: &str) -> bool {
        self.regex().is_some_and(|regex| regex.is_match(path.as_bytes()))
    }

    /// Whether it matches any run of whole names in the path, as a line of .gitignore with `**/` does.
    pub fn matches_within(&self, path: &str) -> bool {
        let slashes = || path.match_indices('/').map(|(at, _)| at);
        let from = |start: usize| {
            slashes().chain([path.len()]).any(|end| end > start && self.matches(&path[start..end]))
        };
        from(0) || slashes().any(|slash| from(slash + 1))
    }

    pub fn has_number(&self, number: &str) -> bool {
        self.text.contains(&format!("{{{number}}}"))
    }

    /// The value of `{step}`, `{rank}` or `{ranks}` in a path that matches.
    pub fn number(&self, number: &str, path: &str) -> Option<u64> {
        let regex = self.regex().filter(|regex| regex.is_match(path.as_bytes()))?;
        str::from_utf8(regex.captures(path.as_bytes())?.name(number)?.as_bytes()).ok()?.parse().ok()
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    /// One pattern after each comma or line break that is not between braces.
    pub fn parse(list: &str) -> Result<Self, String> {
        let mut depth = 0;
        let items = list.split(|c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            c == '\n' || c == ',' && depth == 0
        });
        let items = items.map(str::trim).filter(|item| !item.is_empty());
        items.map(|item| Pattern::new(item)?.checked()).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Pattern> {
        self.0.iter()
    }

    pub fn matches(&self, path: &str) -> bool {
        self.iter().any(|pattern| pattern.matches(path))
    }

    pub fn matches_within(&self, path: &str) -> bool {
        self.iter().any(|pattern| pattern.matches_within(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_the_whole_last_number() {
        let step = |pattern, path| Pattern::new(pattern).unwrap().number("step", path);
        assert_eq!(step("*{step}", "epoch3_step1200"), Some(1200));
        assert_eq!(step("iter_{step}", "iter_0000070"), Some(70));
        assert_eq!(step("checkpoint-{step}", "checkpoint-8.tmp"), None);
        assert_eq!(step("é.{step}", "é.7"), Some(7));
    }

    #[test]
    fn a_list_splits_outside_braces_and_matches_at_any_depth() {
        let patterns = Patterns::parse("*.{pt,pth}, global_step*/").unwrap();
        for path in ["a.pt", "c-1/rng.pth", "c-1/global_step1/x/y.bin"] {
            assert!(patterns.matches_within(path), "{path}");
        }
        assert!(!patterns.matches_within("c-1/a.ptx"));
    }

    #[test]
    fn a_mistake_in_a_pattern_is_named() {
        for (text, fault) in
            [("a-{stpe}", "{stpe}"), ("/a", "relative"), ("a[", "no glob"), ("{step}{step}", "twice")]
        {
            assert!(Pattern::new(text).unwrap_err().contains(fault), "{text}");
        }
    }
}
