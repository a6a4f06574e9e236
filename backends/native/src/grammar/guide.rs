//! llguidance, as the engine's [`Guide`].

use std::sync::Arc;

use llguidance::api::{ParserLimits, StopReason, TopLevelGrammar};
use llguidance::toktrie::{TokEnv, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use roundhouse_api::Grammar;
use roundhouse_engine::{GrammarState, Guide};
use serde_json::{Value, json};

use super::limits::JsonPosition;
use super::schema;
use super::tokens::Tokens;

/// Between two JSON tokens: enough to indent, and too little to stall in.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,40}";

/// Compiles grammars for one vocabulary.
pub(super) struct Compiler {
    factory: ParserFactory,
    tokens: Arc<Tokens>,
}

impl Compiler {
    pub(super) fn new(tokens: Tokens) -> Result<Self, String> {
        let tokens = Arc::new(tokens);
        let mut factory = ParserFactory::new_simple(&(tokens.clone() as TokEnv)).map_err(cause)?;
        // Room for objects with hundreds of optional properties. A step waits for its masks, so no more.
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: 20_000,
            step_max_items: 500_000,
            step_lexer_fuel: 1_000_000,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { factory, tokens })
    }

    pub(super) fn compile(&self, grammar: &Grammar) -> Result<GrammarCursor, String> {
        let regex = |source: &str| self.start(TopLevelGrammar::from_regex(&format!("(?:{source})")), None);
        let json = |schema: Value| self.start(json_of(schema), Some(JsonPosition::default()));
        match grammar {
            Grammar::Object => json(json!({"type": "object"})),
            Grammar::Schema(given) => {
                schema::check_cost(given)?;
                let tidied = schema::tidied(given);
                let relaxed = schema::with_looser_objects(&tidied);
                json(tidied).or_else(|cause| json(relaxed.ok_or(cause)?))
            }
            Grammar::Regex(source) => regex(source),
            Grammar::Choice(choices) => {
                regex(&Vec::from_iter(choices.iter().map(|choice| regex_syntax::escape(choice))).join("|"))
            }
        }
    }

    fn start(
        &self,
        grammar: TopLevelGrammar,
        position: Option<JsonPosition>,
    ) -> Result<GrammarCursor, String> {
        let mut matcher = Matcher::new(Ok(self.factory.create_parser(grammar).map_err(cause)?));
        // Much is built only as it is needed. What fails at once is a refusal, not a broken reply.
        if !matcher.is_accepting().map_err(cause)? {
            let first = matcher.compute_mask().map(|mask| mask.first_bit_set().unwrap_or_default());
            let begun = first.and_then(|first| matcher.clone().consume_token(first as u32));
            begun.map_err(|error| format!("no text can begin it ({})", cause(error)))?;
        }
        Ok(GrammarCursor { matcher, position, tokens: self.tokens.clone() })
    }
}

fn json_of(mut schema: Value) -> TopLevelGrammar {
    if !schema.is_object() {
        schema = json!({"allOf": [schema]});
    }
    // This replaces the caller's own. That only one branch of a `oneOf` fits is checked in the finished reply.
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": true, "coerce_one_of": true});
    TopLevelGrammar::from_json_schema(schema)
}

fn cause(error: anyhow::Error) -> String {
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with('<'));
    Vec::from_iter(lines.map(str::trim)).join(" ")
}

/// A position in a compiled grammar, after the tokens that a sequence has generated.
#[derive(Clone)]
pub(super) struct GrammarCursor {
    matcher: Matcher,
    /// If the text is JSON.
    position: Option<JsonPosition>,
    tokens: Arc<Tokens>,
}

impl GrammarCursor {
    /// A copy that shares no automaton, so that one job can neither fill nor lock another's.
    pub(super) fn deep_clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), position: self.position, tokens: self.tokens.clone() }
    }

    fn state(&mut self) -> GrammarState {
        match self.matcher.stop_reason() {
            StopReason::NotStopped => match self.matcher.is_accepting() {
                Ok(true) => GrammarState::MayEnd,
                Ok(false) => GrammarState::Open,
                Err(_) => GrammarState::Stuck,
            },
            StopReason::NoExtension => GrammarState::Complete,
            _ => GrammarState::Stuck,
        }
    }
}

impl Guide for GrammarCursor {
    fn allow(&mut self, mask: &mut [u32]) -> GrammarState {
        let state = self.state();
        if let Ok(allowed) = self.matcher.compute_mask() {
            let allowed = &allowed.as_slice()[..mask.len()];
            mask.copy_from_slice(allowed);
            let has_way = self.position.is_none_or(|position| self.tokens.limits.restrict(position, mask));
            // The schema may need more digits or levels.
            if state == GrammarState::Open && !has_way {
                mask.copy_from_slice(allowed);
            }
            return state;
        }
        mask.fill(0);
        if matches!(state, GrammarState::MayEnd | GrammarState::Complete) {
            GrammarState::Complete
        } else {
            GrammarState::Stuck
        }
    }

    fn advance(&mut self, token: u32) -> GrammarState {
        let bytes = self.tokens.tok_trie().token(token).iter().copied();
        self.position = self.position.map(|position| bytes.fold(position, JsonPosition::after));
        self.matcher.consume_token(token).map_or(GrammarState::Stuck, |()| self.state())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}
