//! Learns about a model by trying its template, once, when it is loaded.
//!
//! Conversations that differ in one thing are rendered, with made-up words in place of the texts. What stands
//! around those words, and what differs between two renderings, gives the markers.

mod arguments;
mod calls;
mod controls;
mod history;
mod parts;
mod round_trip;

use serde_json::{Map, Value, json};

pub(crate) use self::controls::ThinkingControls;
pub(crate) use self::history::{HistoryRules, ReasoningHistory};
use super::jinja::Jinja;
use crate::format::marker::units;
use crate::format::{CallSyntax, ReplyFormat, named};

const USER: &str = "zquser";
const ANSWER: &str = "zqanswer";
const THOUGHT: &str = "zqthought";
const RESULT: &str = "zqresult";
const TOOLS: [&str; 2] = ["zqfirst", "zqsecond"];
/// Some templates take only ids of nine characters.
const IDS: [&str; 2] = ["zqcallone", "zqcalltwo"];
/// In alphabetical order, since some templates sort them.
const KEYS: [&str; 2] = ["zqkeya", "zqkeyb"];
const VALUES: [&str; 2] = ["zqvaluea", "zqvalueb"];

/// All that trying a template has shown.
pub(crate) struct Findings {
    pub(crate) history: HistoryRules,
    pub(crate) controls: ThinkingControls,
    /// The markers of reasoning and answers. Its `calls` are empty, unless the format is one described by hand.
    pub(crate) format: ReplyFormat,
    pub(crate) calls: CallFinding,
}

/// What a template shows of tool calls.
pub(crate) enum CallFinding {
    /// It knows nothing of tools.
    NoTools,
    /// It shows tools, in this prompt, but never writes a call.
    Unwritten(String),
    /// It writes calls in this way, and they are parsed back.
    Found(Box<CallSyntax>),
    /// It writes calls that cannot be parsed back, for this reason.
    Unreadable(&'static str),
}

impl Findings {
    pub(super) fn of(jinja: &Jinja, source: &str) -> Self {
        let mut prober = Prober { jinja, variables: Map::new(), history: HistoryRules::default() };
        let controls = ThinkingControls::of(&prober, source);
        let without_thinking = prober.with(controls.switched(false)).prompt().unwrap_or_default();
        prober.variables = controls.switched(true);
        prober.history = HistoryRules::of(&prober);
        let mut format = parts::find(&prober, source, &without_thinking);

        let calls = match (prober.history.shows_calls, prober.history.shows_tools) {
            (false, false) => CallFinding::NoTools,
            (false, true) => CallFinding::Unwritten(prober.prompt().unwrap_or_default()),
            (true, _) => match calls::find(&prober, &mut format) {
                Some(syntax) if named::is_harmony(&syntax) => {
                    format = named::harmony();
                    CallFinding::Found(syntax.into())
                }
                Some(syntax) if round_trip::holds(&prober, &format, &syntax) => {
                    CallFinding::Found(syntax.into())
                }
                Some(_) => CallFinding::Unreadable(
                    "the calls that its template writes are not parsed back as they were",
                ),
                None => {
                    CallFinding::Unreadable("its template writes calls in a way that could not be described")
                }
            },
        };
        Self { history: prober.history, controls, format, calls }
    }
}

/// Renders made-up conversations.
#[derive(Clone)]
struct Prober<'a> {
    jinja: &'a Jinja,
    variables: Map<String, Value>,
    /// What is known so far of how the template wants messages.
    history: HistoryRules,
}

impl Prober<'_> {
    fn with(&self, variables: Map<String, Value>) -> Self {
        let mut prober = self.clone();
        prober.variables.extend(variables);
        prober
    }

    fn with_variable(&self, name: &str, value: Value) -> Self {
        self.with(Map::from_iter([(name.to_owned(), value)]))
    }

    /// `None` if the template fails.
    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Option<String> {
        let mut messages = messages.to_vec();
        for message in &mut messages {
            self.history.shape_content(message);
            if self.history.needs_reasoning
                && message["role"] == "assistant"
                && message.get("reasoning_content").is_none()
            {
                message["reasoning_content"] = "".into();
            }
        }
        let mut variables = json!({
            "messages": messages, "tools": TOOLS.map(tool), "documents": null, "add_generation_prompt": add_generation_prompt,
        });
        self.variables.iter().for_each(|(name, value)| variables[name] = value.clone());
        self.jinja.render(variables).ok()
    }

    fn shows(&self, messages: &[Value], word: &str) -> bool {
        self.render(messages, true).is_some_and(|text| text.contains(word))
    }

    /// The whole prompt for one message of the user's.
    fn prompt(&self) -> Option<String> {
        self.render(&[said("user", USER)], true)
    }

    /// What the template writes after the user's words: with no `turn`, the prompt for one.
    fn after_user(&self, turn: Option<Value>) -> Option<String> {
        let is_prompt = turn.is_none();
        let text = self.render(&Vec::from_iter([said("user", USER)].into_iter().chain(turn)), is_prompt)?;
        Some(text.rsplit_once(USER)?.1.to_owned())
    }

    fn id(&self, place: usize) -> String {
        if self.history.needs_named_ids { history::named_id(TOOLS[place], place) } else { IDS[place].into() }
    }

    /// A turn of the assistant's with a call for each of `arguments`, which are at most two.
    fn calling(&self, arguments: &[Value]) -> Value {
        let calls = arguments.iter().zip(TOOLS).enumerate().map(|(place, (arguments, name))| {
            let arguments = if self.history.needs_text_arguments { arguments.to_string().into() } else { arguments.clone() };
            json!({"id": self.id(place), "type": "function", "function": {"name": name, "arguments": arguments}})
        });
        json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(calls)})
    }

    fn result(&self, place: usize) -> Value {
        json!({"role": "tool", "tool_call_id": self.id(place), "content": RESULT})
    }
}

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn tool(name: &str) -> Value {
    let text = json!({"type": "string", "description": "A text."});
    let parameters =
        json!({"type": "object", "properties": {KEYS[0]: text, KEYS[1]: text}, "required": [KEYS[0]]});
    json!({"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}})
}

/// Two strings.
fn plain_arguments() -> Value {
    json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]})
}

/// The bytes of the whole markers that both texts start with.
fn common_start(one: &str, other: &str) -> usize {
    units(one).into_iter().zip(units(other)).take_while(|(a, b)| a == b).map(|(unit, _)| unit.len()).sum()
}

/// The bytes of the whole markers that both texts end with.
fn common_end(one: &str, other: &str) -> usize {
    let pairs = units(one).into_iter().rev().zip(units(other).into_iter().rev());
    pairs.take_while(|(a, b)| a == b).map(|(unit, _)| unit.len()).sum()
}

/// What the model writes of `turn`: all that follows the part that `prompt` has too.
fn after_prompt<'a>(turn: &'a str, prompt: &str) -> &'a str {
    turn.strip_prefix(prompt).unwrap_or_else(|| &turn[common_start(turn, prompt)..])
}
