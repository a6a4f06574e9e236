//! Compiles a description into the patterns that the parser looks for, once for each model. This is where the
//! slips that models make in markers are allowed for.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use crate::format::marker::{
    self, ANY, ID, Incomplete, Input, KEY, Match, NAME, Pattern, has_tag, tags, units,
};
use crate::format::{ArgumentStyle, CallSyntax, ReplyFormat};

/// The keys under which a call that is a JSON object may have its arguments, beside its format's own.
pub(super) const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// A description with its patterns.
pub(crate) struct CompiledFormat {
    pub(crate) description: ReplyFormat,
    pub(super) calls: Vec<CallPatterns>,
    /// The rules for a request without tools, and for one with them.
    rules: [Rules; 2],
    /// All the markers' text, to tell which special tokens are part of one: without calls, and with them.
    spellings: [String; 2],
}

/// What may come in each part of a reply. The first rule that matches counts.
#[derive(Default)]
pub(super) struct Rules {
    /// Before any text of a part.
    pub(super) lead: RuleSet,
    pub(super) after_call: RuleSet,
    pub(super) content: RuleSet,
    pub(super) reasoning: RuleSet,
}

#[derive(Default)]
pub(super) struct RuleSet {
    rules: Vec<Rule>,
    first_bytes: Vec<u8>,
}

#[derive(Clone)]
pub(super) struct Rule {
    pattern: Pattern,
    pub(super) action: Action,
    /// The pattern could be ordinary text, so it counts only with the name of a tool that was offered.
    needs_offered: bool,
}

/// What a marker means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    OpenReasoning,
    OpenBuiltinCall,
    CloseReasoning,
    OpenAnswer,
    Skip,
    /// The head of a call in the syntax with this index.
    Call(usize),
    /// What comes before a call that is a JSON object, and does not start with its name.
    CallObject(usize),
}

/// The patterns that matter within the arguments of one syntax.
#[derive(Default)]
pub(super) struct CallPatterns {
    /// Each marker that can only come after the arguments.
    pub(super) closers: Vec<Pattern>,
    /// All that follows the arguments of one call.
    pub(super) tail: Pattern,
    /// What may follow that: the next call, or the end of the calls.
    pub(super) sequels: Vec<Pattern>,
    /// The spellings of the marker before a tagged value.
    pub(super) value_opens: Vec<Pattern>,
    /// The keys of the name and of the arguments, if a call is a JSON object.
    pub(super) object_keys: Option<(String, String)>,
}

impl RuleSet {
    fn new(groups: &[&[Rule]]) -> Self {
        let mut rules = Vec::<Rule>::new();
        for rule in groups.concat() {
            if !rule.pattern.is_empty() && !rules.iter().any(|other| other.pattern == rule.pattern) {
                rules.push(rule);
            }
        }
        let mut first_bytes = Vec::from_iter(rules.iter().filter_map(|rule| rule.pattern.first_byte()));
        first_bytes.sort_unstable();
        first_bytes.dedup();
        Self { rules, first_bytes }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(super) fn may_start_with(&self, byte: u8) -> bool {
        self.first_bytes.contains(&byte)
    }

    /// The first rule that matches at the start of `input`. `is_offered` tells the names of the request's tools.
    pub(super) fn find<'a>(
        &self,
        input: Input<'a>,
        is_offered: impl Fn(&str) -> bool,
    ) -> Result<Option<(Action, Match<'a>)>, Incomplete> {
        for rule in &self.rules {
            if let Some(found) = rule.pattern.find(input)?
                && (!rule.needs_offered || is_offered(found.name))
            {
                return Ok(Some((rule.action, found)));
            }
        }
        Ok(None)
    }
}

impl CompiledFormat {
    pub(crate) fn new(description: ReplyFormat) -> Self {
        let mut heads = Heads::default();
        let calls = Vec::from_iter(
            description
                .calls
                .iter()
                .enumerate()
                .map(|(index, syntax)| heads.add(index, syntax, &description.framing)),
        );
        let rules = [Rules::new(&description, &Heads::default()), Rules::new(&description, &heads)];

        let ReplyFormat { reasoning, answer, framing, .. } = &description;
        let mut markers = vec![&answer.open, &answer.close];
        markers.extend(answer.other_opens.iter().chain(framing));
        markers.extend(reasoning.iter().flat_map(|it| [&it.open, &it.close, &it.gap]));
        let without_calls = String::from_iter(markers.iter().map(|marker| &marker[..]));
        let mut with_calls = without_calls.clone();
        for syntax in &description.calls {
            with_calls += &syntax.write_calls([("", String::new()), ("", String::new())]);
            match &syntax.arguments {
                ArgumentStyle::Json => {}
                ArgumentStyle::Literal(style) => with_calls += &style.quote,
                ArgumentStyle::Tagged(style) => {
                    with_calls.extend([&style.open[..], &style.close, &style.separator])
                }
            }
        }
        Self { description, calls, rules, spellings: [without_calls, with_calls] }
    }

    pub(super) fn rules(&self, may_call: bool) -> &Rules {
        &self.rules[usize::from(may_call)]
    }

    /// Whether a reply can have any marker.
    pub(crate) fn has_markers(&self, may_call: bool) -> bool {
        !self.rules(may_call).lead.is_empty()
    }

    /// Whether this special token is part of one of the markers.
    pub(crate) fn spells(&self, token: &str, may_call: bool) -> bool {
        self.spellings[usize::from(may_call)].contains(token)
    }
}

fn rule(marker: &str, action: Action) -> Rule {
    Rule { pattern: Pattern::new(marker), action, needs_offered: false }
}

fn rules<'a>(markers: impl IntoIterator<Item = &'a String>, action: Action) -> Vec<Rule> {
    markers.into_iter().map(|marker| rule(marker, action)).collect()
}

impl Rules {
    fn new(format: &ReplyFormat, heads: &Heads) -> Self {
        let reasoning = format.reasoning.iter();
        let opens = reasoning.clone().flat_map(|it| [&it.open].into_iter().chain(&it.other_opens));
        let mut opens = rules(opens, Action::OpenReasoning);
        opens.extend(rules(reasoning.clone().flat_map(|it| &it.builtin_opens), Action::OpenBuiltinCall));
        let closes = rules(reasoning.map(|it| &it.close), Action::CloseReasoning);
        let answers =
            rules([&format.answer.open].into_iter().chain(&format.answer.other_opens), Action::OpenAnswer);
        let framing = rules(format.framing.iter().chain([&format.answer.close]), Action::Skip);

        let Heads { marked, unmarked, later, objects, empty, glue } = heads;
        let lead = [marked, unmarked, objects, empty, &opens, &closes, &answers, &framing].map(Vec::as_slice);
        // Where each part is a message of its own, one may begin before the last has been closed.
        let is_framed = !framing.iter().all(|rule| rule.pattern.is_empty());
        let parts = if is_framed && has_tag(&format.answer.open) {
            [&opens[..], &answers].concat()
        } else {
            Vec::new()
        };
        Self {
            lead: RuleSet::new(&lead),
            after_call: RuleSet::new(&[later, &lead.concat(), glue]),
            content: RuleSet::new(&[marked, objects, empty, &parts, &framing]),
            reasoning: RuleSet::new(&[&closes, marked, if parts.is_empty() { &[] } else { &answers[..1] }]),
        }
    }
}

/// The rules for calls, by where they apply.
#[derive(Default)]
struct Heads {
    /// Heads that start with a marker, and so can follow any text.
    marked: Vec<Rule>,
    /// Heads that start with the name or a brace.
    unmarked: Vec<Rule>,
    /// Heads without their opening, after another call.
    later: Vec<Rule>,
    objects: Vec<Rule>,
    /// An opening and a closing with no call between them.
    empty: Vec<Rule>,
    /// What stands after and between calls.
    glue: Vec<Rule>,
}

/// A head that ends in the start of a JSON object which holds the name and the arguments.
struct ObjectHead<'a> {
    before: &'a str,
    name_key: &'a str,
    arguments_key: &'a str,
}

impl<'a> ObjectHead<'a> {
    fn of(head: &'a str) -> Option<Self> {
        static OBJECT: LazyLock<Regex> = LazyLock::new(|| {
            let member = r#""\w+"\s*:\s*"[^"]*"\s*,\s*"#;
            let source = format!(
                r#"\{{\s*(?:{member})*"(\w+)"\s*:\s*"\{{name\}}"\s*,\s*(?:{member})*"(\w+)"\s*:\s*$"#
            );
            Regex::new(&source).expect("the pattern is valid")
        });
        let found = OBJECT.captures(head)?;
        let (_, [name_key, arguments_key]) = found.extract();
        Some(Self { before: &head[..found.get_match().start()], name_key, arguments_key })
    }
}

impl Heads {
    fn add(&mut self, index: usize, syntax: &CallSyntax, framing: &[String]) -> CallPatterns {
        let CallSyntax { opening, tail, closing, .. } = syntax;
        let separator = syntax.separator.as_deref().unwrap_or(";");
        let closers =
            Vec::from_iter(tags(tail).chain(tags(closing)).chain(tail.contains("```").then_some("```")));
        let value_opens = value_opens(&syntax.arguments);
        let object = ObjectHead::of(&syntax.head);

        // The prompt, or the part before, may already have written the marker that starts a message.
        let unframed = framing
            .iter()
            .find_map(|marker| syntax.head.strip_prefix(marker).filter(|rest| rest.starts_with(NAME)));
        for head in [&syntax.head[..]].into_iter().chain(unframed).flat_map(spellings) {
            let followers = followers(&head, syntax, &value_opens, &closers);
            let calls = |lead: &str, needs_offered: bool| {
                let pattern = Pattern::new(&[lead, &head].concat());
                let patterns = match &followers[..] {
                    [] => vec![pattern],
                    _ => followers.iter().map(|next| pattern.clone().before(next)).collect(),
                };
                Vec::from_iter(patterns.into_iter().map(|pattern| Rule {
                    pattern,
                    action: Action::Call(index),
                    needs_offered,
                }))
            };
            if is_marked(&[opening, &head[..]].concat()) {
                self.marked.extend(calls(opening, false));
            } else {
                self.unmarked.extend(calls(opening, true));
            }
            if is_marked(&head) {
                self.marked.extend(calls("", !opening.trim().is_empty()));
                if has_tag(opening) {
                    self.marked.extend(calls(&[opening, ANY].concat(), false));
                }
            } else if is_marked(separator) {
                self.marked.extend(calls(separator, true));
            }
            self.later.extend(calls("", head.trim_start().starts_with(NAME)));
        }
        // A model may leave out the outer tag, where the name has a tag of its own.
        if let [_, .., inner] = Vec::from_iter(tags(&syntax.head))[..]
            && inner.contains(NAME)
        {
            self.marked.push(Rule { needs_offered: true, ..rule(inner, Action::Call(index)) });
        }
        if let Some(ObjectHead { before, .. }) = object {
            let before_object = |lead: &str| Rule {
                pattern: Pattern::new(lead).before("{"),
                ..rule("", Action::CallObject(index))
            };
            let lead = [opening, before].concat();
            if is_marked(&lead) {
                self.objects.push(before_object(&lead));
            }
            self.later.extend(is_marked(opening).then(|| before_object(&[separator, before].concat())));
            self.glue.push(rule(&format!(r#", "{ID}": "{ANY}""#), Action::Skip));
        }
        if has_tag(opening) && has_tag(closing) {
            self.empty.push(rule(&[&opening[..], closing].concat(), Action::Skip));
        }
        for marker in [tail, separator, closing] {
            self.glue.push(rule(marker, Action::Skip));
            let is_glue = |unit: &&str| has_tag(unit) || !unit.contains(char::is_alphanumeric);
            self.glue.extend(units(marker).into_iter().filter(is_glue).map(|unit| rule(unit, Action::Skip)));
        }

        let mut sequels = vec![Pattern::new(&[separator, &syntax.head].concat()), Pattern::new(closing)];
        sequels.extend(is_marked(&syntax.head).then(|| Pattern::new(&syntax.head)));
        CallPatterns {
            closers: closers.into_iter().map(Pattern::new).collect(),
            tail: Pattern::new(tail),
            sequels,
            value_opens: value_opens.iter().map(|open| Pattern::new(open)).collect(),
            object_keys: object.map(|object| (object.name_key.into(), object.arguments_key.into())),
        }
    }
}

/// Whether `text` starts with something that prose and JSON do not.
fn is_marked(text: &str) -> bool {
    let lead = text.split('{').next().unwrap_or_default();
    lead.contains(|c: char| !c.is_whitespace() && !"[(,;".contains(c))
}

/// A head as the template writes it, and then as models also do.
fn spellings(head: &str) -> Vec<String> {
    static NAMESPACE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\w+\.\{name\}").expect("the pattern is valid"));
    let mut spellings = vec![head.to_owned()];
    if let Some(ObjectHead { before, name_key, arguments_key }) = ObjectHead::of(head) {
        for key in [arguments_key].into_iter().chain(ARGUMENT_KEYS) {
            for kind in ["", r#""type": "function", "#] {
                spellings.push(format!(r#"{before}{{{kind}"{name_key}": "{NAME}", "{key}": "#));
            }
        }
        return spellings;
    }
    let parts = units(head);
    if let Some(place) = parts.iter().position(|unit| *unit == ID)
        && place > 1
    {
        spellings.push([&parts[..place - 1], &parts[place + 1..]].concat().concat());
    }
    // Without a tag before it, the namespace is all that marks the name.
    if head.split(NAME).next().is_some_and(|lead| has_tag(lead) && !lead.contains('=')) {
        spellings.push(NAMESPACE.replace(head, NAME).into_owned());
    }
    // The name as an attribute, quoted in another way.
    for quoted in ["=\"{name}\"", "='{name}'", "={name}"] {
        spellings.extend(["=\"{name}\">", "={name}>"].map(|own| head.replace(own, &format!("{quoted}>"))));
    }
    // A tag that closes itself, for a call without arguments.
    if let Some(open) = head.trim_end().strip_suffix("\">") {
        spellings.push(format!("{open}\" />"));
    }
    let mut seen = HashSet::new();
    spellings.retain(|spelling| seen.insert(spelling.clone()));
    spellings
}

/// What must follow `head` for it to be one. Empty if it ends in a tag, which leaves no doubt.
fn followers(head: &str, syntax: &CallSyntax, value_opens: &[String], closers: &[&str]) -> Vec<String> {
    if units(head.trim_end()).last().is_some_and(|unit| has_tag(unit)) {
        return Vec::new();
    }
    match &syntax.arguments {
        ArgumentStyle::Json => vec!["{".into()],
        ArgumentStyle::Literal(_) => vec!["{".into(), "(".into()],
        ArgumentStyle::Tagged(_) => {
            value_opens.iter().cloned().chain(closers.iter().map(|it| it.to_string())).collect()
        }
    }
}

fn value_opens(arguments: &ArgumentStyle) -> Vec<String> {
    let ArgumentStyle::Tagged(style) = arguments else { return Vec::new() };
    let mut opens = vec![style.open.clone()];
    // Where the key has a closing tag of its own, models sometimes leave out the value's opening one.
    if let [earlier @ .., last] = &units(style.open.trim_end())[..]
        && earlier.contains(&KEY)
        && earlier.concat().split(KEY).nth(1).is_some_and(has_tag)
        && has_tag(last)
    {
        opens.push(earlier.concat());
    }
    // Or the attribute that tells the type.
    let attribute = Regex::new(&format!(r#" \w+="{}""#, regex::escape(marker::TYPE)));
    opens.extend(attribute.map(|attribute| attribute.replace(&style.open, "").into_owned()));
    // Or they write the key's attribute in another way. A key is read without its quotes.
    opens.push(style.open.replace("=\"{key}\">", "={key}>"));
    if !style.open.contains('"') {
        opens.push(style.open.replace("={key}>", " name={key}>"));
    }
    let mut seen = HashSet::new();
    opens.retain(|open| seen.insert(open.clone()));
    opens
}
