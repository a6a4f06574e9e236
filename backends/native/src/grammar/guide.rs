//! llguidance, as the engine's [`Guide`].

use std::sync::Arc;

use llguidance::api::{ParserLimits, StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use roundhouse_api::Grammar;
use roundhouse_engine::{Guide, Standing};
use serde_json::{Value, json};

use super::schema;

/// Between two JSON tokens: enough to indent, and too little to stall in.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,40}";
/// The trie has no room for longer tokens.
const LONGEST_TOKEN: usize = 1000;

pub(super) struct Compiler(ParserFactory);

impl Compiler {
    pub(super) fn new(spellings: Vec<Option<Vec<u8>>>, rows: usize) -> Result<Self, String> {
        // The marker is never part of UTF-8. A token with no bytes is never allowed.
        let is_usable =
            |bytes: &Vec<u8>| bytes.len() <= LONGEST_TOKEN && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        let mut words =
            Vec::from_iter(spellings.into_iter().map(|bytes| bytes.filter(is_usable).unwrap_or_default()));
        words.resize(rows, Vec::new());
        // The end tokens differ from job to job, so the engine adds them to each mask.
        let trie = TokTrie::from(&TokRxInfo::new(rows as u32, INVALID_TOKEN), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(cause)?;
        // Room for objects with hundreds of optional properties. A step waits for its masks, so no more.
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: 20_000,
            step_max_items: 500_000,
            step_lexer_fuel: 1_000_000,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self(factory))
    }

    pub(super) fn compile(&self, grammar: &Grammar) -> Result<Place, String> {
        let regex = |source: &str| TopLevelGrammar::from_regex(&format!("(?:{source})"));
        let grammar = match grammar {
            Grammar::Object => json_of(json!({"type": "object"})),
            Grammar::Schema(given) => json_of(schema::survey(given).map(|()| schema::tidied(given))?),
            Grammar::Regex(source) => regex(source),
            Grammar::Choice(choices) => {
                regex(&Vec::from_iter(choices.iter().map(|choice| regex_syntax::escape(choice))).join("|"))
            }
        };
        let mut matcher = Matcher::new(Ok(self.0.create_parser(grammar).map_err(cause)?));
        // Much is built only as it is needed. What fails at once is a refusal, not a broken reply.
        if !matcher.is_accepting().map_err(cause)? {
            matcher.compute_mask().map_err(|error| format!("no text can begin it ({})", cause(error)))?;
        }
        Ok(Place(matcher))
    }
}

fn json_of(mut schema: Value) -> TopLevelGrammar {
    if !schema.is_object() {
        schema = json!({"allOf": [schema]});
    }
    // This replaces the caller's own, which could switch checks off.
    schema["x-guidance"] =
        json!({"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": true});
    TopLevelGrammar::from_json_schema(schema)
}

fn cause(error: anyhow::Error) -> String {
    let text = error.to_string();
    if text.starts_with("oneOf") {
        return "the branches of a `oneOf` may overlap; use `anyOf`, or give each a required `const` property"
            .into();
    }
    let lines = text.lines().take_while(|line| !line.starts_with('<'));
    Vec::from_iter(lines.map(str::trim)).join(" ")
}

pub(super) struct Place(Matcher);

impl Place {
    /// A copy that shares no automaton, so that one job can neither fill nor lock another's.
    pub(super) fn apart(&self) -> Self {
        Self(self.0.deep_clone())
    }

    fn standing(&mut self) -> Standing {
        match self.0.stop_reason() {
            StopReason::NotStopped => match self.0.is_accepting() {
                Ok(true) => Standing::MayEnd,
                Ok(false) => Standing::Open,
                Err(_) => Standing::Stuck,
            },
            StopReason::NoExtension => Standing::Complete,
            _ => Standing::Stuck,
        }
    }
}

impl Guide for Place {
    fn allow(&mut self, mask: &mut [u32]) -> Standing {
        let standing = self.standing();
        if let Ok(allowed) = self.0.compute_mask() {
            mask.copy_from_slice(&allowed.as_slice()[..mask.len()]);
            return standing;
        }
        mask.fill(0);
        if matches!(standing, Standing::MayEnd | Standing::Complete) {
            Standing::Complete
        } else {
            Standing::Stuck
        }
    }

    fn advance(&mut self, token: u32) -> Standing {
        self.0.consume_token(token).map_or(Standing::Stuck, |()| self.standing())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(Self(self.0.clone()))
    }
}
