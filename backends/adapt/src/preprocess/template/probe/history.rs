//! Finds what conversations a template can take without failing or losing a part, so that `fit` can change
//! others into those.

use serde_json::{Value, json};

use super::{ANSWER, IDS, Prober, RESULT, THOUGHT, TOOLS, USER, VALUES, plain_arguments, said};

/// The fields of a message from which templates read its reasoning.
const REASONING_KEYS: [&str; 6] =
    ["reasoning_content", "reasoning", "thinking", "thought", "think", "tool_plan"];

/// What a chat template can render, and how it wants messages.
#[derive(Clone, Copy, Default)]
pub(crate) struct HistoryRules {
    pub(crate) shows_tools: bool,
    pub(crate) shows_calls: bool,
    pub(crate) shows_results: bool,
    /// It reads a message's content only as a list of parts, as the templates of image models may.
    pub(crate) needs_content_parts: bool,
    pub(crate) needs_descriptions: bool,
    pub(crate) needs_text_defaults: bool,
    pub(crate) needs_short_ids: bool,
    /// It writes a call's id and not its name, so the id must hold that.
    pub(crate) needs_named_ids: bool,
    /// It wants a call's arguments as JSON text.
    pub(crate) needs_text_arguments: bool,
    /// It goes through a call's arguments, so they must be an object even where the model wrote none.
    pub(crate) needs_object_arguments: bool,
    pub(crate) needs_result_names: bool,
    /// Each turn of the assistant's must have reasoning, if only an empty one.
    pub(crate) needs_reasoning: bool,
    pub(crate) takes_one_call: bool,
    /// Of a turn with both words and calls, it shows only one.
    pub(crate) drops_words_beside_calls: bool,
    pub(crate) drops_system: bool,
    pub(crate) drops_late_system: bool,
    /// It fails on a result that follows no call, or loses it.
    pub(crate) drops_stray_results: bool,
    /// The first turn must be the user's.
    pub(crate) needs_user_first: bool,
    /// The user and the assistant must take turns.
    pub(crate) alternates: bool,
    /// The assistant must speak between a result and the user.
    pub(crate) needs_turn_after_results: bool,
    pub(crate) refuses_empty_turns: bool,
    /// The field from which it reads a message's reasoning.
    pub(crate) reasoning_key: Option<&'static str>,
    pub(crate) reasoning_history: ReasoningHistory,
    /// It takes the words beside a call for reasoning, and refuses to have both.
    pub(crate) refuses_reasoning_beside_words: bool,
}

/// How much of its earlier reasoning a template shows the model again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ReasoningHistory {
    #[default]
    Nothing,
    /// That of the steps since the user last spoke.
    CurrentTurn,
    All,
}

/// The id of a conversation's call number `place`, for a template that takes the tool's name from it.
pub(super) fn named_id(name: &str, place: usize) -> String {
    format!("functions.{name}:{place}")
}

impl HistoryRules {
    pub(super) fn of(prober: &Prober) -> Self {
        let mut prober = prober.clone();
        prober.find_content_shape();
        prober.find_call_shape();
        prober.find_tool_rules();
        prober.find_turn_rules();
        prober.find_reasoning_rules();
        prober.history
    }

    /// Puts a message's text into the form in which this template reads it.
    pub(crate) fn shape_content(&self, message: &mut Value) {
        if self.needs_content_parts && message["content"].is_string() {
            message["content"] = json!([{"type": "text", "text": message["content"].take()}]);
        }
    }

    /// The id that this template needs for a conversation's call number `place`, if it cannot take `id`.
    pub(crate) fn other_id(&self, id: &str, name: &str, place: usize) -> Option<String> {
        if self.needs_named_ids {
            return Some(named_id(name, place));
        }
        let is_short = id.len() == IDS[0].len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        (self.needs_short_ids && !is_short)
            .then(|| blake3::hash(id.as_bytes()).to_hex()[..IDS[0].len()].into())
    }
}

impl Prober<'_> {
    /// A step of an agent: the user's words, `turn`, and a result for each of its calls.
    fn step(&self, turn: Value) -> Vec<Value> {
        let calls = turn["tool_calls"].as_array().map_or(0, Vec::len);
        let mut results = Vec::from_iter((0..calls).map(|place| self.result(place)));
        if self.history.needs_result_names {
            results.iter_mut().zip(TOOLS).for_each(|(result, name)| result["name"] = name.into());
        }
        [vec![said("user", USER), turn], results].concat()
    }

    fn one_call(&self) -> Vec<Value> {
        self.step(self.calling(&[plain_arguments()]))
    }

    fn find_content_shape(&mut self) {
        let alone = [said("user", USER)];
        if !self.shows(&alone, USER) {
            self.history.needs_content_parts = true;
            self.history.needs_content_parts = self.shows(&alone, USER);
        }
    }

    /// Finds the form in which the template shows a call's name and arguments.
    fn find_call_shape(&mut self) {
        let answer = || Some(said("assistant", ANSWER));
        if self.after_user(answer()).is_none() {
            self.history.needs_reasoning = true;
            self.history.needs_reasoning = self.after_user(answer()).is_some();
        }
        let call =
            |prober: &Self| prober.after_user(Some(prober.calling(&[plain_arguments()]))).unwrap_or_default();
        // Python's `str` of an object is not what a model writes in place of JSON.
        let is_shown =
            |text: &str| text.contains(VALUES[1]) && !text.contains(&format!("': '{}'}}", VALUES[1]));
        if !is_shown(&call(self)) {
            self.history.needs_text_arguments = true;
            self.history.needs_text_arguments = is_shown(&call(self));
        }
        let text = call(self);
        self.history.shows_calls = text.contains(VALUES[1]);
        self.history.needs_named_ids = text.contains(IDS[0]) && !text.contains(TOOLS[0]);
        if self.render(&self.one_call(), true).is_none() {
            self.history.needs_result_names = true;
            self.history.needs_result_names = self.render(&self.one_call(), true).is_some();
        }
    }

    fn find_tool_rules(&mut self) {
        let alone = [said("user", USER)];
        let takes = |function: Value| {
            let tools = json!([{"type": "function", "function": function}]);
            self.with_variable("tools", tools).render(&alone, true).is_some()
        };
        let choice = json!({"type": "integer", "description": "A number.", "enum": [1, 2], "default": 1});
        let parameters = json!({"type": "object", "properties": {"count": choice}});
        let changed_call = |pointer: &str, value: &str| {
            let mut messages = self.one_call();
            messages[1].pointer_mut(pointer).into_iter().for_each(|part| *part = value.into());
            messages
        };
        let mut long_id = changed_call("/tool_calls/0/id", "call_1");
        long_id[2]["tool_call_id"] = "call_1".into();
        let two_calls = self.step(self.calling(&[json!({}), plain_arguments()]));
        let talking = changed_call("/content", ANSWER);
        let stray = [said("user", USER), said("assistant", ANSWER), self.result(0)];

        let shows_calls = self.history.shows_calls;
        let shows_tools = self.shows(&alone, TOOLS[1]);
        self.history = HistoryRules {
            shows_tools,
            shows_results: self.shows(&self.one_call(), RESULT),
            needs_descriptions: shows_tools && !takes(json!({"name": TOOLS[0]})),
            needs_text_defaults: shows_tools
                && !takes(json!({"name": TOOLS[0], "description": "A tool.", "parameters": parameters})),
            needs_short_ids: shows_calls && !self.shows(&long_id, VALUES[1]),
            needs_object_arguments: shows_calls
                && !self.shows(&changed_call("/tool_calls/0/function/arguments", ANSWER), ANSWER),
            takes_one_call: shows_calls && !self.shows(&two_calls, VALUES[1]),
            drops_words_beside_calls: shows_calls
                && !(self.shows(&talking, ANSWER) && self.shows(&talking, VALUES[1])),
            drops_stray_results: !self.shows(&stray, RESULT),
            ..self.history
        };
    }

    fn find_turn_rules(&mut self) {
        const SYSTEM: &str = "zqsystem";
        let without_tools = self.with_variable("tools", Value::Null);
        let render = |messages: &[&Value]| {
            without_tools.render(&Vec::from_iter(messages.iter().copied().cloned()), true)
        };
        let user = &said("user", USER);
        let assistant = &said("assistant", ANSWER);
        let system = &said("system", SYSTEM);
        if render(&[user]).is_none() {
            return;
        }
        let shows_answers = render(&[user, assistant, user]).is_some_and(|text| text.contains(ANSWER));
        let late_system = render(&[user, assistant, system, user]);
        let after_results = [self.one_call(), vec![user.clone()]].concat();
        self.history = HistoryRules {
            drops_system: render(&[system, user]).is_none(),
            // One that moves it to the top would spoil the cached prefix.
            drops_late_system: shows_answers
                && late_system.is_none_or(|text| text.find(SYSTEM) < text.find(ANSWER)),
            needs_user_first: render(&[assistant, user]).is_none() || render(&[assistant]).is_none(),
            alternates: render(&[user, user]).is_none(),
            needs_turn_after_results: self.history.shows_results
                && self.render(&after_results, true).is_none(),
            refuses_empty_turns: shows_answers && render(&[user, &said("assistant", ""), user]).is_none(),
            ..self.history
        };
    }

    fn find_reasoning_rules(&mut self) {
        let thinking = |mut turn: Value, key: &str| {
            turn[key] = THOUGHT.into();
            turn
        };
        let call = |key: &str| thinking(self.calling(&[plain_arguments()]), key);
        let answer = |key: &str| thinking(said("assistant", ANSWER), key);
        let is_read = |key: &&str| {
            [call(key), answer(key)]
                .into_iter()
                .any(|turn| self.after_user(Some(turn)).is_some_and(|text| text.contains(THOUGHT)))
        };
        let Some(key) = REASONING_KEYS.into_iter().find(is_read) else { return };
        let mut talking = call(key);
        talking["content"] = ANSWER.into();
        let reasoning_history = if self.shows(&[said("user", USER), answer(key), said("user", USER)], THOUGHT)
        {
            ReasoningHistory::All
        } else if self.shows(&self.step(call(key)), THOUGHT) {
            ReasoningHistory::CurrentTurn
        } else {
            ReasoningHistory::Nothing
        };
        self.history = HistoryRules {
            reasoning_key: Some(key),
            reasoning_history,
            refuses_reasoning_beside_words: self.render(&self.step(talking), true).is_none(),
            ..self.history
        };
    }
}
