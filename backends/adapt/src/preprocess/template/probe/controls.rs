//! Finds the variables with which a template switches reasoning and sets its effort. Each family names them
//! differently, and requests should not have to know.

use roundhouse_api::Conversation;
use serde_json::{Map, Value, json};

use super::Prober;

/// The variable in which every API's switch arrives.
const ENABLE_THINKING: &str = "enable_thinking";
/// The efforts that APIs and templates have, from the least to the most.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const EFFORT_VARIABLES: [&str; 4] = ["reasoning_effort", "thinking_effort", "reasoning_strength", "effort"];

/// How a request can steer a model's reasoning.
#[derive(Default)]
pub(crate) struct ThinkingControls {
    pub(crate) switch: Option<Switch>,
    pub(crate) effort: Option<Efforts>,
}

/// A variable that turns reasoning on and off.
pub(crate) struct Switch {
    pub(crate) variable: &'static str,
    on: Value,
    off: Value,
    is_on_by_default: bool,
}

/// A variable that says how much to reason.
pub(crate) struct Efforts {
    pub(crate) variable: &'static str,
    /// The efforts that the template tells apart, the least first.
    pub(crate) levels: Vec<&'static str>,
}

impl ThinkingControls {
    pub(super) fn of(prober: &Prober, source: &str) -> Self {
        // Some templates leave out their instructions to reason when there are tools.
        let prober = prober.with_variable("tools", Value::Null);
        let is_quoted =
            |word: &str| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{word}{quote}")));
        let mut candidates = vec![
            (ENABLE_THINKING, json!(true), json!(false)),
            ("thinking", json!(true), json!(false)),
            ("thinking_mode", json!("enabled"), json!("disabled")),
            ("thinking_mode", json!("thinking"), json!("chat")),
            ("thinking_budget", json!(-1), json!(0)),
            ("reasoning", json!(true), json!(false)),
        ];
        for off in ["none", "no_think"].into_iter().filter(|off| is_quoted(off)) {
            candidates.extend(EFFORT_VARIABLES.map(|variable| (variable, json!("high"), json!(off))));
        }
        let switch = candidates.into_iter().filter(|(variable, ..)| source.contains(variable)).find_map(
            |(variable, on, off)| {
                let with = prober.with_variable(variable, on.clone()).prompt()?;
                let without = prober.with_variable(variable, off.clone()).prompt()?;
                let is_on_by_default = prober.prompt()? != without;
                (with != without).then_some(Switch { variable, on, off, is_on_by_default })
            },
        );
        let mut controls = Self { switch, effort: None };
        let thinking = prober.with(controls.switched(true));
        let mut variables = EFFORT_VARIABLES.into_iter().filter(|variable| source.contains(variable));
        controls.effort = variables.find_map(|variable| Efforts::of(&thinking, variable, is_quoted));
        controls
    }

    /// The variables that turn reasoning on or off.
    pub(super) fn switched(&self, is_on: bool) -> Map<String, Value> {
        let setting = |switch: &Switch| {
            (switch.variable.to_owned(), if is_on { &switch.on } else { &switch.off }.clone())
        };
        self.switch.iter().map(setting).collect()
    }

    /// Puts a request's switch and effort into the template's own variables. Those that the request has set
    /// itself stay as they are.
    pub(crate) fn apply(&self, chat: &mut Conversation) {
        let variables = &mut chat.template_variables;
        let asked = variables.get(ENABLE_THINKING).and_then(Value::as_bool);
        let thinks = asked.or(chat.reasoning_effort.as_deref().map(|effort| effort != "none"));
        let is_switched_off = thinks == Some(false) && self.switch.is_some();
        if let (Some(efforts), Some(effort), false) = (&self.effort, &chat.reasoning_effort, is_switched_off)
        {
            variables.entry(efforts.variable).or_insert(efforts.nearest(effort).into());
        }
        for (variable, value) in thinks.map(|thinks| self.switched(thinks)).unwrap_or_default() {
            variables.entry(variable).or_insert(value);
        }
    }

    /// Whether the switch is on, once [`ThinkingControls::apply`] has set it.
    pub(crate) fn is_switched_on(&self, chat: &Conversation) -> bool {
        self.switch.as_ref().is_some_and(|switch| {
            chat.template_variables
                .get(switch.variable)
                .map_or(switch.is_on_by_default, |value| *value != switch.off)
        })
    }
}

impl Efforts {
    fn of(prober: &Prober, variable: &'static str, is_quoted: impl Fn(&str) -> bool) -> Option<Self> {
        const UNKNOWN: &str = "zqeffort";
        let prompt = |effort: &str| prober.with_variable(variable, effort.into()).prompt();
        let fallback = prompt(UNKNOWN);
        let prints_any = fallback.as_ref().is_some_and(|text| text.to_lowercase().contains(UNKNOWN));
        let mut levels = Vec::new();
        let mut is_fallback_named = false;
        let mut has_effect = false;
        for effort in EFFORTS.into_iter().skip(1) {
            let Some(text) = prompt(effort) else { continue };
            let is_fallback = Some(&text) == fallback.as_ref();
            let is_taken = match prints_any {
                true => is_quoted(effort) || ["low", "medium", "high"].contains(&effort),
                false => is_quoted(effort) || !is_fallback,
            };
            levels.extend(is_taken.then_some(effort));
            is_fallback_named |= is_taken && is_fallback;
            has_effect |= !is_fallback;
        }
        // What a template does for an effort that it does not know is an effort too: the ordinary one.
        if fallback.is_some() && !prints_any && !is_fallback_named && !levels.contains(&"medium") {
            levels.push("medium");
            levels.sort_by_key(|effort| rank(effort));
        }
        has_effect.then_some(Self { variable, levels })
    }

    /// Of two that are equally near, the higher.
    fn nearest<'a>(&self, effort: &'a str) -> &'a str {
        let Some(wanted) = rank(effort) else { return effort };
        let distance = |level: &&&str| rank(level).map(|level| level.abs_diff(wanted));
        self.levels.iter().rev().min_by_key(distance).map_or(effort, |level| level)
    }
}

fn rank(effort: &str) -> Option<usize> {
    EFFORTS.iter().position(|other| *other == effort)
}
